"""A hunt's graphs, where a fault could hide. `graph_17` builds the one of seed 17.

python -m benchmarks.faults.graphs SEED... draws them into the folder that GRAPHS names.
"""

import os
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from opgap.configs.backends import target_of
from opgap.tasks.searches.hunt import catalog
from opgap.tasks.searches.hunt.drawing import Drawing
from opgap.tasks.searches.hunt.graphs import Graph, Model
from opgap.tasks.searches.hunt.trials import Trials

FOLDER = "GRAPHS"
SETTINGS = PLAIN, SMALL_PART, ZEROS, METRIC = "plain", "small part", "zeros", "beside a metric"
_REPEATS, _CLASSES, _LEAST_ELEMENTS = 64, 4, 32
_SHAPES = (1, 8, 6, 6), (2, 8, 8)
# What real models are made of, so that int8 has something to quantize.
_LAYERS = """
    relu leaky_relu gelu silu hardswish sigmoid tanh softmax add sub mul maximum conv1d conv2d
    max_pool2d avg_pool2d linear layer_norm bmm
"""
Built = tuple[torch.nn.Module, tuple[torch.Tensor]]


class InSmallPart(Model):
    """Its first result is joined to a far longer tensor, which in fp32 is also far larger."""

    gain = 1e4

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        first, *others = super().forward(*inputs)
        large = (inputs[0] * self.gain).flatten().repeat(_REPEATS)
        return torch.cat([large, first.flatten()]), *others


class BesideLogits(Model):
    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return inputs[0].flatten(1)[:, :_CLASSES] * 2, *super().forward(*inputs)


def setting_of(seed: int) -> str:
    return SETTINGS[seed // 4 % len(SETTINGS)]


def _file_of(seed: int) -> Path:
    return Path(os.environ[FOLDER], f"graph_{seed}.pt")


def draw_graphs(seeds: Sequence[int]) -> None:
    """Again where XNNPACK would refuse one, which would leave nothing to blame."""
    samples = catalog.by_operator(catalog.collect())
    samples = {op: it for op, it in samples.items() if op.partition(".")[0] in _LAYERS.split()}
    with Trials(target_of("xnnpack")) as trials:
        for seed in seeds:
            draw, graph = random.Random(seed), Graph()
            torch.manual_seed(seed)
            while not _is_plain(graph) or trials.run(graph).kind not in ("right", "wrong"):
                drawing = Drawing(samples, partial(draw.choice, [*samples]), draw, f"g{seed}")
                graph = drawing.graph(draw.randint(3, 10), first=torch.randn(draw.choice(_SHAPES)))
            _file_of(seed).write_bytes(graph.encode())


def _is_plain(graph: Graph) -> bool:
    values = graph.run()[0]
    results = [values[it] for it in graph.steps]
    is_float = all(it.dtype == torch.float32 for it in values.values())
    return (
        bool(results) and is_float and all(it.unique().numel() >= _LEAST_ELEMENTS for it in results)
    )


def build(seed: int) -> Built:
    """With a random input, whatever its example is."""
    graph = Graph.decode(_file_of(seed).read_bytes())
    model = {SMALL_PART: InSmallPart, METRIC: BesideLogits}.get(setting_of(seed), Model)(graph)
    # Odd seeds go to int8, where so large a neighbour would ruin even a sound graph.
    if isinstance(model, InSmallPart) and seed % 2:
        model.gain = 0.5
    return model.eval(), (graph.samples()[0][0],)


def with_example(seed: int) -> Built:
    graph, (x,) = build(seed)
    return graph, (torch.zeros_like(x) if setting_of(seed) == ZEROS else x,)


def in_parts(seed: int, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What has to meet the limit in dB."""
    first, *others = outputs
    if setting_of(seed) == SMALL_PART:
        return [*first.tensor_split([build(seed)[1][0].numel() * _REPEATS]), *others]
    return others if setting_of(seed) == METRIC else [*outputs]


def __getattr__(name: str) -> Callable[[], Built]:
    if not name.startswith("graph_"):
        raise AttributeError(name)
    return partial(with_example, int(name.removeprefix("graph_")))


if __name__ == "__main__":
    # A fork hangs once its parent has used torch's threads.
    torch.set_num_threads(1)
    draw_graphs([*map(int, sys.argv[1:])])
