"""The steps that repeat a watched lowering. Repro scripts get their source."""

import functools
import io
import pickle
import pkgutil
from typing import Any

from executorch import exir

from opgap.configs.targets import FORWARD
from opgap.tasks.backends.lowering import only_program, to_executorch, with_edge_options
from opgap.tasks.compat.exir import lowering_within


def restore(frozen: bytes, program: Any = None, edge: Any = None) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return edge if name == "edge" else program

    return Unpickler(io.BytesIO(frozen)).load()


def name_of(graph_pass: Any) -> str:
    graph_pass = getattr(graph_pass, "func", graph_pass)
    return str(getattr(graph_pass, "__name__", type(graph_pass).__name__))


def make_quantizer(frozen: bytes) -> Any:
    return restore(frozen)


def convert(prepared: Any, frozen: bytes) -> Any:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    args, kwargs = restore(frozen)
    return convert_pt2e(prepared, *args, **kwargs)


def make_partitioners(program: Any, frozen: list[bytes]) -> list[Any]:
    return [restore(partitioner, program) for partitioner in frozen]


def replay_to_edge(
    program: Any,
    partitioner: Any,
    calls: Any,
    skip_passes: Any = (),
    edge_options: Any = None,
    method: str = FORWARD,
    left_out: Any = (),
    **options: Any,
) -> Any:
    waiting = partitioner if isinstance(partitioner, list) else [*filter(None, [partitioner])]
    edge, skip_passes = None, (*skip_passes, *left_out)
    for function, frozen, count in calls:
        own, waiting = waiting[:count], waiting[count:]
        arguments = restore(frozen, only_program(edge) if edge else program, edge)
        if left_out and "constant_methods" in arguments:
            arguments["constant_methods"] = None
        for name in {"passes", "transform_passes"} & arguments.keys():
            if isinstance(given := arguments[name], list | tuple):
                arguments[name] = [it for it in given if name_of(it) not in skip_passes]
            elif name_of(given) in skip_passes:
                arguments[name] = []
        if edge is None:
            edge = first_call(function, {method: program}, own, edge_options, arguments | options)
        elif function == "transform":
            edge = edge.transform(**arguments)
        elif own:
            edge = edge.to_backend(own[0])
    return functools.reduce(exir.EdgeProgramManager.to_backend, waiting, edge)


def first_call(
    name: str, program: Any, partitioners: Any, edge_options: Any, arguments: Any
) -> Any:
    def lower(*programs: Any, **given: Any) -> Any:
        given["compile_config"] = with_edge_options(given.get("compile_config"), edge_options)
        if function is exir.to_edge:
            return exir.to_edge(*programs, **given)
        given |= {"partitioner": partitioners} if partitioners else {}
        return exir.to_edge_transform_and_lower(*programs, **given)

    function = pkgutil.resolve_name(name)
    if name.startswith("executorch.exir:"):
        return lower(program, **arguments)
    with lowering_within(function, lower):
        return function(program, **arguments)


def replay_to_executorch(edge: Any, frozen: bytes, skip_passes: Any = (), **options: Any) -> Any:
    if config := restore(frozen, only_program(edge), edge):
        config.passes = [it for it in config.passes if name_of(it) not in skip_passes]
    return to_executorch(edge, config=config, **options)
