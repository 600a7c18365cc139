"""Where the elements of a shared matrix lie, as TMA and `wgmma` expect them.

A matrix is cut into panels that are 32, 64 or 128 bytes wide, and stored one panel after another.
In a panel the 16-byte chunks of each row are permuted, so that a column spreads over all banks.
A matrix of one row, which `wgmma` never reads, is one panel and is not permuted.
"""

from stepwell.dialects.core.errors import IRError
from stepwell.dialects.core.index import Index, round_up
from stepwell.dialects.tile.ops import Shared, width

ALIGNMENT = 1024
"""The permutation depends on address bits below this, so a matrix must start at a multiple."""


def panel_bytes(matrix: Shared) -> int:
    row_bytes = width(matrix.columns) * matrix.dtype.bytes
    if width(matrix.rows) == 1:
        return row_bytes
    if row_bytes % 32 or width(matrix.rows) % 8:
        raise IRError(f"{matrix} needs rows of a multiple of 32 bytes, and a multiple of 8 of them")
    return min(row_bytes & -row_bytes, 128)


def panel_columns(matrix: Shared) -> int:
    return panel_bytes(matrix) // matrix.dtype.bytes


def matrix_bytes(matrix: Shared) -> int:
    return width(matrix.rows) * width(matrix.columns) * matrix.dtype.bytes


def slot_bytes(matrix: Shared) -> int:
    return round_up(matrix_bytes(matrix), ALIGNMENT)


def plain_offset(matrix: Shared, row: Index, column: Index) -> Index:
    """An element's offset in bytes, before the permutation."""
    panel, within = column // panel_columns(matrix), column % panel_columns(matrix)
    return (panel * width(matrix.rows) + row) * panel_bytes(matrix) + within * matrix.dtype.bytes


def chunk_mask(matrix: Shared) -> int:
    """An element lies at `offset ^ (offset >> 3 & chunk_mask)`, where `offset` is its plain offset."""
    return 0 if width(matrix.rows) == 1 else panel_bytes(matrix) - 16


def descriptor_fields(matrix: Shared, k_major: bool) -> int:
    """The `wgmma` matrix descriptor without its address, which goes in the low bits in units of 16 bytes."""
    between_panels = 16 if k_major else width(matrix.rows) * panel_bytes(matrix)
    between_eight_rows = 8 * panel_bytes(matrix)
    mode = {128: 1, 64: 2, 32: 3}[panel_bytes(matrix)]
    return between_panels >> 4 << 16 | between_eight_rows >> 4 << 32 | mode << 62
