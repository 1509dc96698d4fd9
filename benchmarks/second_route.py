"""One cell's verdict and culprits, without opgap's lowering, taps, metrics or blame.

opgap only loads the model and the samples. The verdict comes from ExecuTorch's documented steps.
For the culprits, each operator in turn is fake-quantized alone, with the quantizer's own observers.
"""

import json
import math
import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks.on_arm_plainly import VARIABLE
from benchmarks.plain_routes import ROUTES, Xnnpack, XnnpackOnArm
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.store.opening import open_store
from opgap.artifacts.tables.parquet import read_rows
from opgap.artifacts.tables.rows import HandleRow
from opgap.artifacts.tables.tensors import TensorReader
from opgap.tasks.devices.emulator.device import Emulator
from opgap.tasks.engine.inputs.sources.loading import load_model
from opgap.tasks.graphs.operators import call_nodes
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import read_sequence

Tensors = Sequence[torch.Tensor]


def sqnr_db(right: Tensors, wrong: Tensors) -> float:
    pairs = ((a.double(), b.double()) for a, b in zip(right, wrong, strict=True))
    return min(20 * math.log10(a.norm() / (a - b).norm().clamp(min=1e-30)) for a, b in pairs)


class Partly(Interpreter):
    """Runs an observed model in float, but for the observers that are chosen."""

    def __init__(self, observed: GraphModule, inputs: Tensors) -> None:
        super().__init__(observed, garbage_collect_values=False)
        self._inputs = inputs
        self._chosen: Collection[Node] = ()
        self._right = tree_leaves(self.run(*inputs, enable_io_processing=False))
        self._in_float = dict(self.env)

    def sqnr_with(self, chosen: Collection[Node]) -> float:
        self._chosen, changed = chosen, set(chosen)
        for node in self.graph.nodes:
            changed.update([node] if changed.intersection(node.all_input_nodes) else [])
        same = {node: value for node, value in self._in_float.items() if node not in changed}
        wrong = self.run(*self._inputs, initial_env=same, enable_io_processing=False)
        return sqnr_db(self._right, tree_leaves(wrong))

    def run_node(self, n: Node) -> Any:
        if n.op != "call_module":
            return super().run_node(n)
        if not n.users:
            return None  # Export's check of the arguments.
        value, observer = self.env[n.all_input_nodes[0]], self.fetch_attr(str(n.target))
        if n not in self._chosen or observer.dtype != torch.int8:
            return value
        scale, zero = observer.calculate_qparams()
        shape = [-1, *[1] * (value.dim() - 1)] if scale.numel() > 1 else []
        scale, zero = scale.reshape(shape), zero.reshape(shape)
        steps = (value / scale).round().add(zero).clamp(observer.quant_min, observer.quant_max)
        return (steps - zero) * scale


def observers_by_operator(observed: GraphModule) -> dict[str, list[Node]]:
    """Those of its output, and of its weights."""
    found = defaultdict(list)
    for node in observed.graph.nodes:
        if node.op == "call_module" and node.users:
            source = node.all_input_nodes[0]
            found[_maker(next(iter(node.users)) if source.op == "get_attr" else node)].append(node)
    return found


def _maker(node: Node) -> str:
    """An observer after a dropout quantizes the output of the operator before that."""
    while node.op == "call_module" or "dropout" in str(node.target):
        node = node.all_input_nodes[0]
    return node.name


def check_culprits(
    cell: CellReport, observed: GraphModule, names: Sequence[str], samples: Sequence[Tensors]
) -> dict[str, Any]:
    """Each culprit's SQNR alone, its rank by that, and the SQNR with only it left in float."""
    observers = observers_by_operator(observed)
    alone: dict[str, float] = defaultdict(lambda: math.inf)
    origins = {
        row.debug_handle: row.origin for row in read_rows(Path(str(cell.files.handles)), HandleRow)
    }
    accused = [[names[origins[handle]] for handle in it.handles] for it in cell.culprits]
    spared = [math.inf] * len(accused)
    for sample in {culprit.sample for culprit in cell.culprits}:
        partly = Partly(observed, samples[sample])
        for name, nodes in observers.items():
            alone[name] = min(alone[name], partly.sqnr_with(nodes))
        for at, own in enumerate(accused):
            others = {it for name, nodes in observers.items() if name not in own for it in nodes}
            spared[at] = min(spared[at], partly.sqnr_with(others))
    figures = [min(alone.get(name, math.inf) for name in own) for own in accused]
    ranks = [1 + sum(other < figure for other in alone.values()) for figure in figures]
    worst = sorted(alone.items(), key=lambda pair: pair[1])[: len(figures)]
    return {
        "culprits": list(zip(figures, ranks, spared, strict=True)),
        "scanned": len(observers),
        "worst": worst,
    }


@torch.no_grad()
def check(run: StoredRun, name: str) -> dict[str, Any]:
    index, store = run.index_of(name), run.folder.store
    cell, exported = run.folder.header().sweep.cells()[index], run.folder.progress(index).export
    assert exported is not None
    loaded = load_model(cell.model).methods["forward"]
    model = loaded.model
    assert isinstance(model, torch.nn.Module)

    def nested(sample: Tensors) -> tuple[tuple[Any, ...], dict[str, Any]]:
        rest = sample[len(loaded.args) :]
        return tuple(sample[: len(loaded.args)]), dict(zip(loaded.kwargs, rest, strict=True))

    def call(module: Any, sample: Tensors) -> list[torch.Tensor]:
        args, kwargs = nested(sample)
        return tree_leaves(module(*args, **kwargs))

    data = ModelData(exported, partial(store.path, exported))
    samples, calibration = (
        [first.inputs for first, *_ in listed]
        for listed in (data.samples(exported.samples_at(None)), data.calibration())
    )
    expected = [call(model, sample) for sample in samples]
    if cell.target.casts_to == "float16":
        model = model.half()
        samples = [[it.half() if it.is_floating_point() else it for it in own] for own in samples]
    program = torch.export.export(model, *nested(samples[0]))
    found: dict[str, Any] = {"culprits": []}
    route = ROUTES[cell.target.backend](cell.target.is_quantized)
    if cell.target.cpu:
        os.environ[VARIABLE] = shlex.join(Emulator(cell.target.cpu).python)
        route = XnnpackOnArm(cell.target.is_quantized)
    if cell.target.is_quantized:
        names = [node.name for node in call_nodes(program.graph_module)]
        observed = prepare_pt2e(program.module(check_guards=False), route.quantizer())
        for sample in calibration:
            call(observed, sample)
        # Other quantizers' passes rename the nodes.
        if isinstance(route, Xnnpack):
            found = check_culprits(run.cell(name), observed, names, samples)
        converted = convert_pt2e(observed, fold_quantize=route.folds_weights)
        simulated = [call(converted, sample) for sample in samples]
        found["simulated_db"] = min(map(sqnr_db, expected, simulated))
        program = torch.export.export(converted, *nested(samples[0]))
    execute = route.lower(program)
    found |= route.facts
    if execute is None:
        return found
    actual = [execute(sample) for sample in samples]
    with TensorReader(run.file(name, "device")) as reader:
        stored = [read_sequence(reader, "output", number) for number in range(len(samples))]
    is_identical = all(map(torch.equal, tree_leaves(actual), tree_leaves(stored)))
    return {**found, "sqnr_db": min(map(sqnr_db, expected, actual)), "is_identical": is_identical}


def main(store: str, run: str, name: str) -> None:
    torch.set_num_threads(1)
    _unsafe_reset_threadpool(1)
    # Vela and the emulation layer print from native code too.
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)
        json.dump(check(StoredRun(RunFolder.find(open_store(store), run)), name), results)


if __name__ == "__main__":
    main(*sys.argv[1:])
