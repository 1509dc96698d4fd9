"""The ways in which a cure can change a lowering, in the order in which they are applied."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from opgap.configs.lowering_options import NEEDED_OPTIONS
from opgap.configs.overrides import FLOAT, HALF, LAYER_WAYS, SMOOTH, WEIGHTS
from opgap.configs.targets import Target

CPU = "cpu"
INITIALIZE = "initialize_buffers"
CONTIGUOUS = "contiguous_inputs"
ONLY_LAYERS = "only_layers"
"""Everything starts in float, and only what other moves name is quantized."""
_SKIP = "skip "


@dataclass(frozen=True)
class Way:
    phrase: str
    """With a place for the operators that it applies to."""
    setting: Callable[[Target], dict[str, Any]] | None = None
    """The target's options that it changes. Without, it is an override or a rule."""


def skipping(graph_pass: str) -> str:
    return _SKIP + graph_pass


def with_weights(which: str) -> str:
    """`which` is their entry in the store, or a search's own name for them until they have one."""
    return f"{WEIGHTS} {which}"


def weights_in(way: str) -> str | None:
    return way.partition(" ")[2] if way.startswith(with_weights("")) else None


def ways_among(names: Collection[str], target: Target) -> Iterator[tuple[str, Way]]:
    """Float comes after the finer quantizers, since the last override that matches counts."""
    own = {name: _own_way(name, target) for name in names if name not in _FIRST | _LAST}
    return ((name, way) for name, way in (_FIRST | own | _LAST).items() if name in names)


def _own_way(name: str, target: Target) -> Way:
    """A pass of the user's that is left out, or another of the backend's quantizers."""
    if (skipped := name.removeprefix(_SKIP)) != name:
        phrase = f"Leave out the pass {skipped}"
        return Way(
            phrase, lambda it: {"skip_passes": (*dict.fromkeys([*it.skip_passes, skipped]),)}
        )
    if weights_in(name):
        return Way("Rescale the weights, or round them so that their errors cancel")
    quantizer = getattr(target, "other_quantizers", {}).get(name)
    return Way(quantizer.phrase if quantizer else name)


def _with_option(option: Any, target: Target) -> dict[str, Any]:
    changed = {option.name.lstrip("_"): option.value}
    return {option.section: getattr(target, option.section).model_copy(update=changed)}


_FIRST = {
    **{it.name: Way(f"Lower with {it.code}", partial(_with_option, it)) for it in NEEDED_OPTIONS},
    INITIALIZE: Way("Store the initial values of mutable buffers", lambda _: {INITIALIZE: True}),
    CONTIGUOUS: Way(
        "Call .contiguous() on the model's inputs, for export and for every call",
        lambda _: {CONTIGUOUS: True},
    ),
    "identity": Way("Write {} with other operators"),
    "decomposed": Way("Decompose {}"),
    "contiguous": Way("Make the inputs of {} contiguous"),
    "float64": Way("Compute {} in float64"),
    HALF: Way("Lower the whole model in fp16"),
    "min_max": Way("Calibrate each range to its least and greatest value"),
    "percentile": Way("Calibrate each range to all but the outer 0.01% of its values"),
    "least_error": Way("Calibrate each range to the least squared error"),
    ONLY_LAYERS: Way("Leave everything in float32, but for these layers"),
    SMOOTH: Way("Move the outliers of the inputs of {} into the weights, as SmoothQuant does"),
}
_LAST = {
    **{
        name: Way(
            f"Give {{}} {way.bits}-bit weights"
            + f" in groups of {way.group}" * bool(way.group)
            + " and a scale for each token's input" * (way.op == "linear")
        )
        for name, way in LAYER_WAYS.items()
    },
    FLOAT: Way("Leave {} in float32"),
    CPU: Way("Keep {} on the CPU"),
}
