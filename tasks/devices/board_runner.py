"""Runs a .pte with the flags and files of ExecuTorch's executor_runner.

With --calls it also makes calls of several methods on one loaded program, which that cannot.

It needs only ExecuTorch's wheel and NumPy, so this one file can be copied to a board.
"""

import argparse
import ctypes
import importlib
import inspect
import json
import math
import os
import pickle
import resource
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
# In DLPack's DLTensor, and among its codes.
_TYPE_CODE, _BFLOAT = 20, 4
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
    stored = _stored_as(dtype)
    if len(data) != (wanted := math.prod(bound) * stored.itemsize):
        raise ValueError(f"{file} has {len(data)} bytes, and the program takes {wanted}")
    flat = np.frombuffer(bytearray(data), stored)[: math.prod(shape)]
    array = flat.reshape([shape[axis] for axis in order]).transpose([*map(int, np.argsort(order))])
    return _as_input(array, dtype)


def _as_input(array: Any, dtype: str) -> Any:
    value = _Bfloat16(array) if dtype == "bfloat16" else array
    # Before 1.6, the runtime imports torch, and takes and returns only its tensors.
    return torch.from_dlpack(value) if (torch := sys.modules.get("torch")) else value


def _as_array(output: Any) -> Any:
    torch = sys.modules.get("torch")
    is_opaque = torch and output.dtype == torch.bfloat16
    return np.asarray(output.view(torch.int16) if torch and is_opaque else output)


def _stored_as(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


class _Bfloat16:
    """NumPy has no such type, so this names it in the DLPack capsule of an array of its bits."""

    def __init__(self, bits: Any) -> None:
        self._bits, self.__dlpack_device__ = bits, bits.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        capsule, opened = self._bits.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        opened.restype, opened.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        ctypes.c_uint8.from_address(opened(capsule, b"dltensor") + _TYPE_CODE).value = _BFLOAT
        return capsule


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def _loader(options: argparse.Namespace, content: bytes) -> Callable[[], Loaded]:
    # Without torch, it starts in a tenth of the time.
    os.environ["EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT"] = "executorch"
    from executorch import runtime

    quantized = [*Path(runtime.__file__).parents[1].glob("lib/libexecutorch_kernels_quantized.*")]
    for library in (*quantized, *options.library):
        ctypes.CDLL(str(library))
    if not quantized:
        # Older wheels have them only as a library of torch's.
        importlib.import_module("executorch.kernels.quantized")
    if options.cpu_threads:
        binding = importlib.import_module("executorch.extension.pybindings.portable_lib")
        binding._unsafe_reset_threadpool(options.cpu_threads)  # noqa: SLF001
    data = {"data_path": options.data_path}
    if options.data_path and not _takes(runtime.Runtime.load_program, "data_path"):
        raise ValueError("this ExecuTorch's runtime takes no --data_path. It came with 1.5")
    load = partial(runtime.Runtime.get().load_program, content, **data if options.data_path else {})
    return partial(Loaded, load, lambda: content)


def _serve(options: argparse.Namespace) -> None:
    """Answers pickles: None, "load", or a method with its inputs. A tensor is a tuple."""
    questions = os.fdopen(sys.stdin.fileno(), "rb")
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # qemu would leave two core files in the user's folder.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    load, loaded = _loader(options, options.model_path.read_bytes()), list[Loaded]()

    def unpacked(dtype: str, shape: Any, strides: Any, memory: bytes) -> Any:
        stored = _stored_as(dtype)
        steps = [it * stored.itemsize for it in strides] if memory else None
        return _as_input(np.ndarray(shape, stored, bytearray(memory), strides=steps), dtype)

    def packed(tensor: Any) -> tuple[Any, ...]:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return dtype, (*tensor.shape,), bytearray(_as_array(tensor).tobytes())

    while questions.peek(1):
        question, error, outputs = pickle.load(questions), None, []
        try:
            if question == "load":
                # First, or both would hold the packed weights.
                loaded.clear()
                loaded.append(load())
            elif question:
                inputs = [unpacked(*it) if isinstance(it, tuple) else it for it in question[1]]
                results = loaded[0].method(question[0]).execute(inputs)
                outputs = [packed(it) if hasattr(it, "dtype") else it for it in results]
        except (RuntimeError, ValueError) as refusal:
            error = str(refusal)
        pickle.dump((error, outputs), answers)
        answers.flush()


def _run(options: argparse.Namespace, calls: list[argparse.Namespace]) -> None:
    content = options.model_path.read_bytes()
    loaded = _loader(options, content)()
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
            array = _as_array(result)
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
    parser.add_argument("--cpu_threads", type=int, default=0)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    try:
        if options.serve:
            return _serve(options)
        lines = options.calls.read_text().splitlines() if options.calls else []
        _run(options, [parser.parse_args(shlex.split(line)) for line in lines])
    except (OSError, RuntimeError, ValueError, struct.error) as error:
        sys.exit(f"opgap-runner: {error}")


if __name__ == "__main__":
    main()
