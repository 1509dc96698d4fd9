"""The baseline: one cell through ExecuTorch's ETRecord, ETDump and Inspector, as its tutorial does.

python -m benchmarks.inspector_recipe resnet18|minilm fp32|int8

It prints one line of JSON. Nothing of opgap is imported before the work is done.
"""

import contextlib
import json
import resource
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import Inspector
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime
from torch.export import ExportedProgram

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_DEBUG_BUFFER_BYTES = 128 << 20


def load(name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    if name == "resnet18":
        import timm

        model = timm.create_model("resnet18.a1_in1k", pretrained=True)
        return model.eval(), (torch.randn(1, 3, 224, 224),)
    from transformers import AutoModel, AutoTokenizer

    sentence = Path(__file__).with_name("sentence.txt").read_text().strip()
    tokens = AutoTokenizer.from_pretrained(_MINILM)(sentence, return_tensors="pt")
    model = AutoModel.from_pretrained(_MINILM)
    return model.eval(), (tokens["input_ids"], tokens["attention_mask"])


def quantized(program: ExportedProgram, inputs: tuple[Any, ...]) -> ExportedProgram:
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    observed = prepare_pt2e(program.module(), quantizer)
    observed(*inputs)
    return torch.export.export(convert_pt2e(observed), inputs)


def inspect(program: ExportedProgram, inputs: tuple[Any, ...], folder: Path) -> list[list[str]]:
    """The nodes behind each of the Inspector's rows, by their names in `program`."""
    pte, etrecord, etdump, buffer = (str(folder / name) for name in ("a.pte", "b", "c", "d"))
    lowered = to_edge_transform_and_lower(
        program, partitioner=[XnnpackPartitioner()], generate_etrecord=True
    ).to_executorch()
    lowered.save(pte)
    record = lowered.get_etrecord()
    record.update_representative_inputs(inputs)
    record.save(etrecord)
    loaded = Runtime.get().load_program(
        Path(pte), enable_etdump=True, debug_buffer_size=_DEBUG_BUFFER_BYTES
    )
    loaded.load_method("forward").execute(inputs)
    loaded.write_etdump_result_to_file(etdump, buffer)
    inspector = Inspector(etdump_path=etdump, etrecord=etrecord, debug_buffer_path=buffer)
    rows = inspector.calculate_numeric_gap("SNR")["aot_ops"]
    # Where it cannot use the ATen graph, the Inspector names edge nodes.
    edge = {node.name: node for node in inspector.get_exported_program().graph.nodes}
    own = {node.name for node in program.graph.nodes}
    return [[name if name in own else _origin(edge[name], own) for name in row] for row in rows]


def _origin(node: Any, own: set[str]) -> str:
    from opgap.tasks.graphs.operators import ancestors

    return next((it.name for it in reversed([*ancestors(node)]) if it.name in own), "")


def count_alone(program: ExportedProgram, rows: Sequence[Sequence[str]]) -> int:
    """The compute operators that share their row with no other."""
    from opgap.tasks.graphs.operators import call_nodes, is_compute

    compute = {node.name for node in call_nodes(program.graph_module) if is_compute(node)}
    members = [compute.intersection(row) for row in rows]
    return len({min(names) for names in members if len(names) == 1})


@torch.no_grad()
def main(name: str, precision: str) -> None:
    torch.set_num_threads(1)
    _unsafe_reset_threadpool(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        model, inputs = load(name)
        model(*inputs)
        program = torch.export.export(model, inputs)
        program = quantized(program, inputs) if precision == "int8" else program
        rows = inspect(program, inputs, Path(folder))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(json.dumps({"peak_mb": peak_mb, "rows": len(rows), "alone": count_alone(program, rows)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
