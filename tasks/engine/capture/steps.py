"""A watched lowering as it is stored, and as a `Lowering` again."""

import dataclasses
import pickle
from functools import partial
from pathlib import Path
from typing import Any

from opgap.artifacts.formats import FORMAT
from opgap.artifacts.migrations import unpickle
from opgap.tasks.backends.lowering import Lowering
from opgap.tasks.engine.capture import replay
from opgap.tasks.engine.capture.journal import RecordedSteps

_BORDER_PASSES = "QuantizeInputs", "QuantizeOutputs"
_PLAIN_CALLS = (("executorch.exir:to_edge_transform_and_lower", pickle.dumps({}), 0),)


def write_steps(file: Path, recorded: RecordedSteps) -> None:
    others = tuple(dataclasses.replace(it, start=0) for it in recorded.others)
    fields = dataclasses.asdict(dataclasses.replace(recorded, start=0, others=others))
    file.write_bytes(pickle.dumps({**fields, "format": FORMAT}))


def read_steps(file: Path) -> RecordedSteps:
    fields = unpickle(file.read_bytes(), "The stored lowering")
    del fields["format"]
    return RecordedSteps(
        **fields | {"others": tuple(RecordedSteps(**it) for it in fields["others"])}
    )


def lowering_of(recorded: RecordedSteps, keeps_borders: bool = True) -> Lowering:
    """Steps that it never came to are ExecuTorch's plain ones."""
    calls = [list(call) for call in recorded.calls or _PLAIN_CALLS]
    left_out: Any = {} if keeps_borders else {"left_out": _BORDER_PASSES}
    steps: dict[str, Any] = {"to_edge": partial(replay.replay_to_edge, calls=calls, **left_out)}
    known: Any = (
        ("quantizer", replay.make_quantizer, recorded.quantizer),
        ("convert", replay.convert, recorded.convert),
        ("partitioner", replay.make_partitioners, [*recorded.partitioners]),
        ("to_executorch", replay.replay_to_executorch, recorded.config or pickle.dumps(None)),
    )
    for name, step, frozen in known:
        if frozen:
            steps[name] = partial(step, frozen=frozen)
    others = {it.method: lowering_of(it, keeps_borders) for it in recorded.others}
    return Lowering(**steps, by_method=others)
