"""The text of the header. Nothing of the user's reaches it but identifiers and numbers."""

from collections.abc import Iterable
from string import Template

from stepwell.backends.c.layout import Field, Layout
from stepwell.backends.c.status import MESSAGES
from stepwell.backends.exported.inputs import span_text
from stepwell.dialects.core.index import Index
from stepwell.dialects.core.types import DType

_HEADER = Template("""\
/* Written by Stepwell for $target. Link with $name.o $libraries. */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ${NAME}_ON_GPU $on_gpu
#define ${NAME}_WEIGHT_BYTES INT64_C($weight_bytes) /* the length of $name.weights */

/* What each function returns. A positive status is the CUDA driver's own CUresult. */
enum {
$statuses
};

/* The loaded code. Any number of threads may share it. */
typedef struct {
    uint64_t opaque[$code_words];
} ${name}_code;

/* The dynamic sizes of one call. */
typedef struct {
$sizes
} ${name}_sizes;

/* What a call with those sizes takes and gives. */
typedef struct {
    int64_t workspace_bytes;
$plan
} ${name}_plan;

/* The caller's memory$where. Each buffer starts at a multiple of 16 bytes.
   Calls that run at the same time need their own workspace, and their own buffers that are not const. */
typedef struct {
    $weights *weights; /* the contents of $name.weights */
    void *workspace;
    int64_t workspace_bytes;
$buffers
} ${name}_buffers;

/* $opening */
int ${name}_open(${name}_code *code);
int ${name}_close(${name}_code *code);

int ${name}_plan_for(const ${name}_sizes *sizes, ${name}_plan *plan);

/* $running */
int ${name}_run(const ${name}_code *code, const ${name}_sizes *sizes, const ${name}_buffers *buffers, $last);

static inline const char *${name}_message(int status) {
    switch (status) {
$messages
    default: return "the CUDA driver failed; cuGetErrorString says why";
    }
}

#ifdef __cplusplus
}
#endif
#endif
""")

_ON_CPU = {
    "libraries": "-fopenmp -lm",
    "where": "",
    "opening": "Checks that this CPU can run the code.",
    "running": "Runs the model on that many OpenMP threads.",
    "last": "int threads",
}
_ON_GPU = {
    "libraries": "-lcuda",
    "where": ", on the device",
    "opening": "Loads the kernels into the current CUDA context, which must be current in every later call.",
    "running": "Queues the model's kernels on a CUstream.",
    "last": "void *stream",
}


def _element(dtype: DType) -> str:
    """A float that C lacks is given as its bits."""
    floats = {DType.F32: "float", DType.F64: "double"}
    return floats.get(dtype) or f"{'' if dtype.is_signed else 'u'}int{8 * dtype.bytes}_t"


def _lines(lines: Iterable[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def _planned(field: Field) -> str:
    shape = f", shape[{len(field.type.shape)}]" if field.type.shape else ""
    return f"struct {{ int64_t bytes{shape}; }} {field.name};"


def _buffer(field: Field) -> str:
    """The plan has the sizes that are dynamic."""

    def listed(indices: Iterable[Index]) -> str:
        return f"[{', '.join(str(n) if isinstance(n, int) else '?' for n in indices)}]"

    type = field.type
    strides = "" if type == type.contiguous() else f", dense with the strides {listed(type.strides or ())}"
    declared = f"{'' if field.is_written else 'const '}{_element(type.dtype)} *{field.name};"
    return f"{declared} /* {type.dtype.long_name}{listed(type.shape)}{strides} */"


def header(layout: Layout, target: str, code_words: int) -> str:
    upper = layout.prefix.upper()
    sizes = [f"int64_t {name}; /* {span_text(size)} */" for name, size in layout.sizes]
    return _HEADER.substitute(
        _ON_CPU if target == "cpu" else _ON_GPU,
        name=layout.prefix,
        NAME=upper,
        target=target,
        on_gpu=int(target != "cpu"),
        weight_bytes=layout.weight_offsets[-1],
        code_words=code_words,
        statuses=_lines(f"{upper}_{status.name} = {status.value}," for status in MESSAGES),
        messages=_lines(f'case {upper}_{status.name}: return "{text}";' for status, text in MESSAGES.items()),
        sizes=_lines(sizes or ["int64_t unused;"]),
        plan=_lines([*map(_planned, layout.tensors), *(f"int64_t {name};" for name in layout.ints)]),
        weights="void" if any(weight.is_updated for weight in layout.interface.weights) else "const void",
        buffers=_lines(map(_buffer, layout.tensors)),
    )
