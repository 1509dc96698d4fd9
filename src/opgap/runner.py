"""Runs a .pte with the flags and files of ExecuTorch's executor_runner.

It needs only ExecuTorch's wheel, so this one file can be copied to a board.
"""

import argparse
import ctypes
import math
import struct
import sys
import time
from pathlib import Path
from typing import Any

_NUMBER_FORMATS = {"Bool": "?", "Int": "<q", "Double": "<d"}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("opgap-runner", description=__doc__, allow_abbrev=False)
    parser.add_argument("--model_path", type=Path, default=Path("model.pte"))
    parser.add_argument("--method_name", default="forward")
    parser.add_argument("--inputs", default="", help="Raw files, with commas between them.")
    parser.add_argument("--input_shapes", default="", help="As in 1x7,1x7. Else the upper bounds.")
    parser.add_argument("--output_file", metavar="BASE", help="Writes each tensor to BASE-N.bin.")
    parser.add_argument("--num_executions", type=int, default=1)
    parser.add_argument("--library", action="append", default=[], help="A delegate's, to load.")
    return parser.parse_args()


def _declared_inputs(content: bytes, method: str) -> list[tuple[str, Any]]:
    """The runtime's own metadata has no dim order, and no type for what is no tensor."""
    from executorch.exir._serialize.generated.executorch_flatbuffer import (
        KernelTypes,
        Program,
        Tensor,
    )

    program = Program.Program.GetRootAs(content)
    plans = (program.ExecutionPlan(i) for i in range(program.ExecutionPlanLength()))
    plan = next((plan for plan in plans if plan.Name().decode() == method), None)
    if plan is None:
        raise ValueError(f"the program has no method '{method}'")
    kinds = {number: name for name, number in vars(KernelTypes.KernelTypes).items()}
    declared = []
    for value in (plan.Values(plan.Inputs(i)) for i in range(plan.InputsLength())):
        tensor = Tensor.Tensor()
        if kinds[value.ValType()] == "Tensor":
            tensor.Init(value.Val().Bytes, value.Val().Pos)
        declared.append((kinds[value.ValType()], tensor))
    return declared


def _read_input(kind: str, declared: Any, file: Path, shape_text: str) -> Any:
    import torch
    from executorch.exir.scalar_type import ScalarType
    from executorch.exir.tensor import get_scalar_type

    data = file.read_bytes()
    if kind != "Tensor":
        return struct.unpack(_NUMBER_FORMATS[kind], data)[0] if kind in _NUMBER_FORMATS else None
    axes = range(declared.SizesLength())
    bound, order = [*map(declared.Sizes, axes)], [*map(declared.DimOrder, axes)]
    shape = [int(size) for size in shape_text.split("x")] if shape_text else bound
    if len(shape) != len(bound) or any(
        size > most for size, most in zip(shape, bound, strict=True)
    ):
        raise ValueError(f"{file} has shape {shape}, and the program takes up to {bound}")
    dtype = get_scalar_type(ScalarType(declared.ScalarType()))
    if len(data) != (wanted := math.prod(bound) * dtype.itemsize):
        raise ValueError(f"{file} has {len(data)} bytes, and the program takes {wanted}")
    flat = torch.frombuffer(bytearray(data or 8), dtype=dtype)[: math.prod(shape)]
    in_memory = flat.reshape([shape[axis] for axis in order])
    return in_memory.permute([order.index(axis) for axis in axes])


def _run(options: argparse.Namespace) -> None:
    import executorch.kernels.quantized  # noqa: F401  Registers its kernels.
    import torch
    from executorch.runtime import Runtime

    for library in options.library:
        ctypes.CDLL(library)
    content = options.model_path.read_bytes()
    program = Runtime.get().load_program(content)
    declared = _declared_inputs(content, options.method_name)
    files = [Path(name) for name in options.inputs.split(",") if name]
    shapes = options.input_shapes.split(",") if options.input_shapes else [""] * len(files)
    if not len(files) == len(shapes) == len(declared):
        raise ValueError(f"the program takes {len(declared)} input(s). Give a file for each")
    method, count = program.load_method(options.method_name), max(options.num_executions, 1)
    for number in range(1, count + 1):
        given = zip(declared, files, shapes, strict=True)
        inputs = [_read_input(*kind, file, shape) for kind, file, shape in given]
        start = time.perf_counter()
        outputs = method.execute(inputs, clone_outputs=False)
        milliseconds = (time.perf_counter() - start) * 1000
        print(f"Iteration {number} of {count}: {milliseconds:f} ms", file=sys.stderr)
    for index, output in enumerate(outputs):
        if options.output_file and isinstance(output, torch.Tensor):
            in_memory = output.permute(output.dim_order()).reshape(-1).view(torch.uint8)
            Path(f"{options.output_file}-{index}.bin").write_bytes(in_memory.numpy().tobytes())


def main() -> None:
    try:
        _run(_arguments())
    except (OSError, RuntimeError, ValueError, struct.error) as error:
        sys.exit(f"opgap-runner: {error}")


if __name__ == "__main__":
    main()
