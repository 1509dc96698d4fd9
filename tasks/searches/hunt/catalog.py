"""The operators that a hunt draws from, each with the calls that torch's own tests make of it."""

import contextlib
import functools
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opgap.tasks.compat.opinfo import sample_calls
from opgap.tasks.compat.pytorch import TorchDispatchMode, pytree, schema_of
from opgap.tasks.searches.hunt.graphs import Graph, Leaf, Step, Value, operator_named, step_of

_SAMPLES_OF_EACH, _MOST_KEPT, _MOST_ELEMENTS = 24, 32, 4096
# Their results depend on memory, on chance or on how the program is trained.
_UNDEFINED = (
    "_",
    "as_strided",
    "empty",
    "new_empty",
    "resize",
    "rand",
    "bernoulli",
    "rrelu",
    "normal",
    "multinomial",
)
# With other arguments than its samples', torch itself goes out of bounds in these.
_UNCHECKED = ("backward", "native_", "segment_reduce")
_SAMPLES_TAKEN_APART = 3
_MODES = ("training", "train")
DTYPES = torch.float32, torch.float64, torch.int64, torch.int32, torch.bool
_PLAIN = bool, int, float, str, type(None), torch.memory_format
Catalog = dict[str, list[Graph]]
"""By operator, graphs of one step."""


class _Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_dispatch__(
        self, target: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = target(*args, **(kwargs or {}))
        is_tensors = all(isinstance(it, torch.Tensor) for it in pytree.tree_leaves(result))
        if target.namespace == "aten" and is_tensors and not schema_of(target).is_mutable:
            self.steps.append(step_of(target, args, kwargs or {}))
        return result


def collect() -> Graph:
    """As one graph, which can be stored."""
    leaves, steps = dict[str, Leaf](), dict[str, Step]()

    def held(tensor: torch.Tensor) -> Value:
        leaves[name := f"t{len(leaves)}"] = Leaf("input", tensor.clone().contiguous())
        return Value(name)

    found, draw = defaultdict[str, list[Step]](list), random.Random(0)
    for step in _calls():
        found[step.op].append(step)
    for step in (
        it for own in found.values() for it in draw.sample(own, min(len(own), _MOST_KEPT))
    ):
        steps[str(len(steps))] = Step(
            step.op, pytree.tree_map_only(torch.Tensor, held, step.arguments)
        )
    return Graph(leaves, steps)


def _calls() -> Iterator[Step]:
    warnings.simplefilter("ignore")
    for call in sample_calls(_SAMPLES_OF_EACH):
        for step in _calls_in(call):
            yield step
            # torch's samples mostly have tensors where a model may have plain numbers.
            first, *others = step.arguments.items() or [("", None)]
            if first[0] == "self" and any(isinstance(it, torch.Tensor) for _, it in others):
                numbers = pytree.tree_map_only(torch.Tensor, _any_element, dict(others))
                packet = getattr(torch.ops.aten, step.name)
                yield from _calls_in(functools.partial(packet, first[1], *numbers.values()))


def _any_element(tensor: torch.Tensor) -> Any:
    return tensor.flatten()[0].item()


def _calls_in(call: Callable[[], object]) -> list[Step]:
    # In that mode an operator arrives whole, as export keeps it.
    with contextlib.suppress(Exception), torch.inference_mode(), _Calls() as seen:
        call()
    return [*filter(_is_usable, seen.steps)]


def _is_usable(step: Step) -> bool:
    def is_plain(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            is_dense = value.layout == torch.strided and not value.is_nested
            return is_dense and value.dtype in DTYPES and 0 < value.numel() <= _MOST_ELEMENTS
        return isinstance(value, _PLAIN) or value in DTYPES

    given = pytree.tree_leaves(step.arguments)
    is_defined = not (step.op.startswith(_UNDEFINED) or any(map(step.arguments.get, _MODES)))
    is_defined &= not any(it in step.op for it in _UNCHECKED)
    has_tensor = any(isinstance(it, torch.Tensor) for it in given)
    return is_defined and has_tensor and all(map(is_plain, given))


def by_operator(whole: Graph) -> Catalog:
    catalog: Catalog = defaultdict(list)
    for step in whole.steps.values():
        leaves = {it: whole.leaves[it] for it in step.sources}
        # An older torch lacks some.
        with contextlib.suppress(AttributeError):
            operator_named(step.op)
            catalog[step.op].append(Graph(leaves, {"step": step}))
    return dict(catalog)


class _Parts(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: set[Any] = set()

    def __torch_dispatch__(
        self, target: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.Tag.core not in target.tags and (rule := _decompositions().get(target)):
            with self:
                if (result := rule(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        self.found.add(target)
        return target(*args, **(kwargs or {}))


@functools.cache
def _decompositions() -> Any:
    return dict(torch.export.default_decompositions().materialize())


def parts_of(samples: Sequence[Graph]) -> set[Any]:
    """About the operators that export takes one apart into, without those that only view."""
    parts = _Parts()
    for sample in samples[:_SAMPLES_TAKEN_APART]:
        with contextlib.suppress(Exception), parts:
            sample.steps["step"].call({name: it.tensor for name, it in sample.leaves.items()})
    return {it for it in parts.found if not it.is_view} or parts.found


def plain_name(operator: object) -> str:
    return str(operator).split(".")[1].strip("_").removesuffix("_copy")
