"""A watched lowering as it is stored, and as a `Lowering` again."""

import dataclasses
import pickle
from functools import partial
from pathlib import Path
from typing import Any

from opgap.artifacts.formats import FORMAT
from opgap.tasks.backends.lowering import Lowering
from opgap.tasks.engine.watching import replay
from opgap.tasks.engine.watching.journal import Trail

_PLAIN_CALLS = (("executorch.exir:to_edge_transform_and_lower", pickle.dumps({}), 0),)


def write_trail(file: Path, trail: Trail) -> None:
    others = tuple(dataclasses.replace(it, start=0) for it in trail.others)
    fields = dataclasses.asdict(dataclasses.replace(trail, start=0, others=others))
    file.write_bytes(pickle.dumps({**fields, "format": FORMAT}))


def read_trail(file: Path) -> Trail:
    fields = pickle.loads(file.read_bytes())
    del fields["format"]
    return Trail(**fields | {"others": tuple(Trail(**it) for it in fields["others"])})


def lowering_of(trail: Trail) -> Lowering:
    """Steps that it never came to are ExecuTorch's plain ones."""
    calls = [list(call) for call in trail.calls or _PLAIN_CALLS]
    steps: dict[str, Any] = {"to_edge": partial(replay.replay_to_edge, calls=calls)}
    known: Any = (
        ("quantizer", replay.make_quantizer, trail.quantizer),
        ("convert", replay.convert, trail.convert),
        ("partitioner", replay.make_partitioners, [*trail.partitioners]),
        ("to_executorch", replay.replay_to_executorch, trail.config or pickle.dumps(None)),
    )
    for name, step, frozen in known:
        if frozen:
            steps[name] = partial(step, frozen=frozen)
    return Lowering(**steps, by_method={it.method: lowering_of(it) for it in trail.others})
