"""Runs a .pte with the flags and files of ExecuTorch's executor_runner.

With --calls it also makes several calls on one loaded program, which that cannot.

It needs only ExecuTorch's wheel and NumPy, so this one file can be copied to a board.
"""

import argparse
import ctypes
import importlib
import inspect
import json
import math
import os
import shlex
import struct
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# The numbers and slots are those of ExecuTorch's program.fbs, which only ever grows at its end.
_KINDS = {2: "int", 3: "bool", 4: "float", 5: "tensor"}
DTYPES = {0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32"}
DTYPES |= {7: "float64", 11: "bool", 15: "bfloat16", 27: "uint16", 28: "uint32", 29: "uint64"}
_PLANS, _NAME, _VALUES, _INPUTS, _OUTPUTS, _ARENAS = 1, 0, 2, 3, 4, 8
_SCALAR_TYPE, _SIZES, _DIM_ORDER, _DYNAMISM = 0, 2, 3, 8
NUMBER_FORMATS = {"bool": "?", "int": "<q", "float": "<d"}


class Declared(NamedTuple):
    """An input or output, as the .pte has it."""

    kind: str
    dtype: str = ""
    bound: tuple[int, ...] = ()
    """The shape at the upper bound."""
    dim_order: tuple[int, ...] = ()
    is_dynamic: bool = False


class Table:
    """Just enough of FlatBuffers. ExecuTorch's own reader takes seconds to import."""

    def __init__(self, content: bytes, pointer: int) -> None:
        self._content = content
        self._start = pointer + self._at("<I", pointer)

    def has(self, slot: int) -> bool:
        return bool(self._place(slot))

    def byte(self, slot: int) -> int:
        return self.number(slot, "B")

    def number(self, slot: int, code: str) -> int:
        return self._at(f"<{code}", place) if (place := self._place(slot)) else 0

    def table(self, slot: int) -> "Table":
        return Table(self._content, self._place(slot))

    def numbers(self, slot: int, code: str) -> tuple[int, ...]:
        first, count = self._vector(slot)
        return struct.unpack_from(f"<{count}{code}", self._content, first)

    def text(self, slot: int) -> bytes:
        first, count = self._vector(slot)
        return self._content[first : first + count]

    def tables(self, slot: int) -> list["Table"]:
        first, count = self._vector(slot)
        return [Table(self._content, first + 4 * index) for index in range(count)]

    def _vector(self, slot: int) -> tuple[int, int]:
        if not (place := self._place(slot)):
            return 0, 0
        start = place + self._at("<I", place)
        return start + 4, self._at("<I", start)

    def _place(self, slot: int) -> int:
        slots, entry = self._start - self._at("<i", self._start), 4 + 2 * slot
        offset = self._at("<H", slots + entry) if entry < self._at("<H", slots) else 0
        return offset and self._start + offset

    def real(self, slot: int) -> float:
        place = self._place(slot)
        return float(struct.unpack_from("<d", self._content, place)[0]) if place else 0.0

    def _at(self, code: str, place: int) -> int:
        return int(struct.unpack_from(code, self._content, place)[0])


class Loaded:
    """A program's methods, each with its own state unless the program was planned to share it.

    That is how an app's Module has them. The Python binding gives all methods one memory.
    """

    def __init__(self, load: Callable[[], Any], read: Callable[[], bytes]) -> None:
        self.program, self._load = load(), load
        self._owners: dict[str, Any] = {}
        names = self.program.method_names
        plans = read_methods(read()).values() if len(names) > 1 else ()
        # The first arena is never used, and shared state gets a third.
        if any(len(plan.numbers(_ARENAS, "q")) > 2 for plan in plans):
            self._owners = dict.fromkeys(names, self.program)
            # Now, since loading a method may write the state's initial values.
            for name in names:
                self.program.load_method(name)

    def owner(self, method: str) -> Any:
        if method not in self._owners:
            self._owners[method] = self._load() if self._owners else self.program
        return self._owners[method]

    def method(self, name: str) -> Any:
        return self.owner(name).load_method(name)


def read_interface(content: bytes, method: str) -> tuple[list[Declared], list[Declared]]:
    """The runtime's own metadata has no dim order, and no type for what is no tensor."""
    if not (plan := read_methods(content).get(method)):
        raise ValueError(f"the program has no method '{method}'")
    values = plan.tables(_VALUES)
    inputs, outputs = (
        [_declared(values[index]) for index in plan.numbers(side, "i")]
        for side in (_INPUTS, _OUTPUTS)
    )
    return inputs, outputs


def read_methods(content: bytes) -> dict[str, Table]:
    return {plan.text(_NAME).decode(): plan for plan in Table(content, 0).tables(_PLANS)}


def _declared(value: Table) -> Declared:
    kind = _KINDS.get(value.byte(0), "other")
    if kind != "tensor":
        return Declared(kind)
    tensor = value.table(1)
    if tensor.byte(_SCALAR_TYPE) not in DTYPES:
        raise ValueError(f"a runner cannot pass tensors of scalar type {tensor.byte(_SCALAR_TYPE)}")
    shape = tensor.numbers(_SIZES, "i"), tensor.numbers(_DIM_ORDER, "B")
    return Declared(kind, DTYPES[tensor.byte(_SCALAR_TYPE)], *shape, bool(tensor.byte(_DYNAMISM)))


def _read_input(declared: Declared, file: Path, shape_text: str) -> Any:
    data, (kind, dtype, bound, order, _) = file.read_bytes(), declared
    if kind != "tensor":
        return struct.unpack(NUMBER_FORMATS[kind], data)[0] if kind in NUMBER_FORMATS else None
    shape = tuple(map(int, shape_text.split("x"))) if shape_text else bound
    if len(shape) != len(bound) or any(map(int.__gt__, shape, bound)):
        raise ValueError(f"{file} has shape {list(shape)}, beyond the program's {list(bound)}")
    stored = np.dtype("int16" if dtype == "bfloat16" else dtype)
    if len(data) != (wanted := math.prod(bound) * stored.itemsize):
        raise ValueError(f"{file} has {len(data)} bytes, and the program takes {wanted}")
    flat = np.frombuffer(bytearray(data), stored)[: math.prod(shape)]
    array = flat.reshape([shape[axis] for axis in order]).transpose([*map(int, np.argsort(order))])
    if dtype != "bfloat16":
        return array
    import torch

    return torch.from_numpy(array).view(torch.bfloat16)


def _as_array(declared: Declared, output: Any) -> Any:
    if declared.dtype == "bfloat16":
        import torch

        output = torch.from_dlpack(output).view(torch.int16)
    return np.asarray(output)


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def _run(options: argparse.Namespace, calls: list[argparse.Namespace]) -> None:
    # Without torch, it starts in a tenth of the time.
    os.environ["EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT"] = "executorch"
    from executorch import runtime

    quantized = [*Path(runtime.__file__).parents[1].glob("lib/libexecutorch_kernels_quantized.*")]
    for library in (*quantized, *options.library):
        ctypes.CDLL(str(library))
    if not quantized:
        # Older wheels have them only as a library of torch's.
        importlib.import_module("executorch.kernels.quantized")
    content, data = options.model_path.read_bytes(), {"data_path": options.data_path}
    if options.data_path and not _takes(runtime.Runtime.load_program, "data_path"):
        raise ValueError("this ExecuTorch's runtime takes no --data_path. It came with 1.5")
    load = partial(runtime.Runtime.get().load_program, content, **data if options.data_path else {})
    loaded = Loaded(load, lambda: content)
    for call in calls or [options]:
        facts = _call(loaded, content, call)
        if calls and call.output_file:
            Path(f"{call.output_file}.json").write_text(json.dumps(facts))


def _call(loaded: Loaded, content: bytes, options: argparse.Namespace) -> dict[str, Any]:
    inputs, outputs = read_interface(content, options.method_name)
    files = [Path(name) for name in options.inputs.split(",") if name]
    shapes = options.input_shapes.split(",") if options.input_shapes else [""] * len(files)
    if not len(files) == len(shapes) == len(inputs):
        raise ValueError(f"the program takes {len(inputs)} input(s). Give a file for each")
    method, count = loaded.method(options.method_name), max(options.num_executions, 1)
    no_copies = {"clone_outputs": False} if _takes(method.execute, "clone_outputs") else {}
    for number in range(1, count + 1):
        values = list(map(_read_input, inputs, files, shapes))
        start = time.perf_counter()
        results = method.execute(values, **no_copies)
        milliseconds = (time.perf_counter() - start) * 1000
        print(f"Iteration {number} of {count}: {milliseconds:f} ms", file=sys.stderr)
    written = {}
    for index, (declared, result) in enumerate(zip(outputs, results, strict=True)):
        if options.output_file and declared.kind == "tensor":
            array = _as_array(declared, result)
            data = array.transpose(declared.dim_order).tobytes()
            Path(f"{options.output_file}-{index}.bin").write_bytes(data)
            written[index] = array.shape
    return {"milliseconds": milliseconds, "shapes": written}


def main() -> None:
    parser = argparse.ArgumentParser("opgap-runner", description=__doc__, allow_abbrev=False)
    parser.add_argument("--model_path", type=Path, default=Path("model.pte"))
    parser.add_argument("--data_path", help="The .ptd with the program's external weights.")
    parser.add_argument("--method_name", default="forward")
    parser.add_argument("--inputs", default="", help="Raw files, with commas between them.")
    parser.add_argument("--input_shapes", default="", help="As in 1x7,1x7. Else the upper bounds.")
    parser.add_argument("--output_file", metavar="BASE", help="Writes each tensor to BASE-N.bin.")
    parser.add_argument("--num_executions", type=int, default=1)
    parser.add_argument("--library", action="append", default=[], help="A delegate's, to load.")
    parser.add_argument("--calls", type=Path, help="A file with one call's flags on each line.")
    options = parser.parse_args()
    try:
        lines = options.calls.read_text().splitlines() if options.calls else []
        _run(options, [parser.parse_args(shlex.split(line)) for line in lines])
    except (OSError, RuntimeError, ValueError, struct.error) as error:
        sys.exit(f"opgap-runner: {error}")


if __name__ == "__main__":
    main()
