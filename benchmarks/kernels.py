"""Lone float16 kernels against torch's on a GPU. Both sides replay a CUDA graph, so no host time counts."""

import statistics
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from stepwell.accuracy import Sample, in_float64, judge, perturbed

ROUNDS = 15
REPLAYS_IN_A_ROUND = 10
PRODUCTS_IN_A_GRAPH = 8
"""Each has operands of its own, as a model's layers do."""

GPT2 = (2304, 768), (768, 768), (3072, 768), (768, 3072), (50257, 768)
PRODUCTS = {
    "wav2vec2": [(499, 768, 768), (499, 3072, 768), (499, 768, 3072)],
    "wav2vec2_bert": [(499, 1024, 1024), (499, 2048, 1024), (499, 4096, 1024), (499, 1024, 4096)],
    "t5": [(128, 768, 768), (128, 3072, 768), (128, 768, 3072), (128, 32128, 768)],
    "gpt2_prefill": [(4096, *weight) for weight in GPT2],
    "gpt2_decode": [(1, *weight) for weight in GPT2],
    "unet": [
        (rows, *weight)
        for rows, width in [(8192, 320), (2048, 640), (512, 1280)]
        for weight in [(width, width), (8 * width, width), (width, 4 * width)]
    ],
}
"""The rows, columns and depth of each workload's linear layers."""

STREAMING = {"gelu": F.gelu, "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:])}
STREAMED_SHAPE = 65536, 1024


@dataclass
class Contest:
    name: str
    theirs: torch.cuda.CUDAGraph
    ours: torch.cuda.CUDAGraph
    operands: object
    """The graphs read them."""


def noise(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def captured(function, operands):
    function(operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(operands)
    graph.replay()
    return graph, results[0]


def contest(name, function, peer, operands):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda groups: [function(*group) for group in groups],
        backend="stepwell",
        options={"fallback": "error"},
    )
    ours, result = captured(compiled, operands)

    def draw(number):
        group = perturbed(operands[0], number)
        got = compiled([group, *operands[1:]])[0] if number else result
        return Sample(got, function(*group), function(*in_float64(group)))

    if not judge(draw).holds:
        raise SystemExit(f"{name} differs from eager")
    theirs, _ = captured(lambda groups: [peer(*group) for group in groups], operands)
    return Contest(name, theirs, ours, operands)


def products():
    for workload, shapes in PRODUCTS.items():
        for rows, columns, depth in shapes:
            operands = [(noise(rows, depth), noise(columns, depth)) for _ in range(PRODUCTS_IN_A_GRAPH)]
            yield contest(f"{workload} {rows} x {columns} x {depth}", F.linear, F.linear, operands)


def streams():
    for name, function in STREAMING.items():
        yield contest(f"{name}, against a copy", function, torch.clone, [(noise(*STREAMED_SHAPE),)])


def milliseconds(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(REPLAYS_IN_A_ROUND):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def report(contests):
    """Prints each speed-up, and their geometric mean."""
    ratios = []
    for each in contests:
        ratio = statistics.median(milliseconds(each.theirs) / milliseconds(each.ours) for _ in range(ROUNDS))
        ratios.append(ratio)
        print(f"{ratio:.2f}x  {each.name}")
    print(f"{statistics.geometric_mean(ratios):.2f}x  in geometric mean\n")


if __name__ == "__main__":
    report(products())
    report(streams())
