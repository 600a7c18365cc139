"""`stepwell doctor`: checks each thing that compiling needs, and says how to mend what is wrong.

Each check imports what it examines, so that a package that is broken is a finding and not a crash.
"""

import os
import platform
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from unittest import mock

from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from stepwell import StepwellError, __version__
from stepwell.cli.terminal import console

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 14)

_REINSTALL = "Reinstall Stepwell in this environment with `pip install`, which also mends what it depends on."


class Ailment(Exception):
    def __init__(self, finding: str, remedy: str) -> None:
        super().__init__(f"{finding}\n{remedy}")


def _stepwell() -> str:
    if not metadata.entry_points(group="torch_dynamo_backends", name="stepwell"):
        raise Ailment(
            'torch cannot find the backend "stepwell", as the package is not installed.', _REINSTALL
        )
    return f"{__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}"


def _torch() -> str:
    import torch

    oldest, newest = (".".join(map(str, version)) for version in (OLDEST_TORCH, NEWEST_TORCH))
    if not OLDEST_TORCH <= tuple(map(int, torch.__version__.split(".")[:2])) <= NEWEST_TORCH:
        raise Ailment(
            f"This is torch {torch.__version__}, and Stepwell needs {oldest} to {newest}.",
            f'pip install "torch=={newest}.*"',
        )
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{torch.__version__}, built {build}"


def _llvm() -> str:
    import llvmlite.binding

    version = ".".join(map(str, llvmlite.binding.llvm_version_info))
    return f"{version}, from llvmlite {llvmlite.__version__}"


def _cpu() -> str:
    import torch

    from stepwell.dialects.targets.cpu import host_cpu

    return (
        f"{host_cpu().name}, {host_cpu().vector_bytes * 8}-bit vectors, {torch.get_num_threads()} thread(s)"
    )


def _gpus() -> str:
    import torch

    if not torch.cuda.is_available():
        if not shutil.which("nvidia-smi") or "CUDA_VISIBLE_DEVICES" in os.environ:
            return "none visible"
        raise Ailment(
            "An NVIDIA driver is installed, but torch finds no GPU.",
            "Install a build of torch for the CUDA version that `nvidia-smi` shows, or update the driver.",
        )
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return "\n".join(
        f"cuda:{n} {gpu.name}, capability {gpu.major}.{gpu.minor}, {decimal(gpu.total_memory)}"
        for n, gpu in enumerate(found)
    )


def _driver() -> str:
    import torch

    from stepwell.backends.cuda import driver

    if not torch.cuda.is_available():
        return "not in use, and only a GPU needs it"
    driver.require_supported()
    found, wanted = (
        ".".join(map(str, each)) for each in (driver.version(), driver.FIRST_WITH_PROGRAMMATIC_EDGES)
    )
    lack = "" if driver.has_dependent_launch() else f"; programmatic dependent launch needs {wanted}"
    return f"for CUDA {found}{lack}"


def _assembler() -> str:
    import torch

    from stepwell.backends.compile.kernels import assembler_version
    from stepwell.backends.cuda import toolchain

    extra = f'pip install "stepwell[cu{(torch.version.cuda or "13").partition(".")[0]}]"'
    try:
        toolchain.require_numba_cuda()
    except StepwellError:
        if torch.cuda.is_available():
            raise Ailment("Numba CUDA is not installed, and a GPU needs it.", extra) from None
        return "not installed, and only a GPU needs it"
    try:
        toolchain.load()
    except Exception as error:
        raise Ailment(f"Numba CUDA cannot assemble a kernel: {error}", extra) from error
    return assembler_version()


def _cache() -> str:
    from stepwell.backends import cache
    from stepwell.cli.cache import usage

    folder, probe = cache.directory(), cache.KERNELS.key_of("doctor")
    try:
        cache.KERNELS.store(probe, b"")
        (cache.KERNELS.folder / probe).unlink(missing_ok=True)
    except OSError as error:
        raise Ailment(
            f"{folder} cannot be written ({error.strerror}), so each process compiles afresh.",
            "Set STEPWELL_CACHE_DIR to a folder of your own, on a disk with room.",
        ) from error
    if not all(cache.is_trusted(status) for section in cache.SECTIONS for _, status in section.files()):
        folders = shlex.join(str(section.folder) for section in cache.SECTIONS if section.folder.exists())
        raise Ailment(
            f"{folder} has entries that other users could have written, and they are ignored.",
            f'If you trust them, make them yours: chown -R "$USER" {folders} && chmod -R go= {folders}',
        )
    count, size = usage(*cache.SECTIONS)
    return f"{folder}: {count} entries, {decimal(size)} of {decimal(cache.cap())}"


def _kernel(device: str) -> str:
    import torch

    def layer(x: torch.Tensor) -> torch.Tensor:
        return (x @ x.T).relu()

    x = (torch.arange(96 * 64).view(96, 64) % 5 - 2).half()
    # An empty cache, so that the whole compiler runs.
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, STEPWELL_CACHE_DIR=empty):
        compiled = torch.compile(layer, backend="stepwell", fullgraph=True, options={"fallback": "error"})
        if not torch.equal(compiled(x.to(device)).cpu(), layer(x)):
            raise Ailment("The result is wrong.", "This is a fault in Stepwell. Report it, with this output.")
    return "compiled and ran, with the right result"


def _checks() -> Iterator[tuple[str, Callable[[], str]]]:
    yield from {"Stepwell": _stepwell, "torch": _torch, "LLVM": _llvm, "CPU": _cpu, "GPUs": _gpus}.items()
    yield from {"Driver": _driver, "Assembler": _assembler, "Cache": _cache}.items()
    yield "Kernel on cpu", partial(_kernel, "cpu")
    try:
        import torch
    except Exception:
        return  # Its own row has said so.
    for n in range(torch.cuda.device_count()):
        yield f"Kernel on cuda:{n}", partial(_kernel, f"cuda:{n}")


def _explained(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises.
    if isinstance(cause, Ailment | StepwellError):
        return str(cause)
    is_missing = isinstance(cause, ImportError | OSError)
    remedy = _REINSTALL if is_missing else "Mend any problem above. If there is none, report this output."
    return f"{type(cause).__name__}: {cause}\n{remedy}"


def run() -> bool:
    """Whether all is well."""
    table, healthy = Table(box=None, show_header=False, pad_edge=False), True
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for subject, check in _checks():
        try:
            table.add_row(subject, Text("ok", "green"), Text(check()))
        except Exception as error:
            table.add_row(subject, Text("PROBLEM", "bold red"), Text(_explained(error)))
            healthy = False
    console().print(table)
    return healthy
