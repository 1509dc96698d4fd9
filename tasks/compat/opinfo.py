"""The sample calls with which torch tests its own operators. They have no public name."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch


def sample_calls(most: int) -> Iterator[Callable[[], object]]:
    """At most so many for each operator, in float32 where it takes that."""
    # Only now, since it takes seconds.
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        dtypes = (it for it in (torch.float32, torch.int64) if info.supports_dtype(it, "cpu"))
        for dtype in itertools.islice(dtypes, int(not info.has_nondeterministic_output)):
            samples: list[Any] = []
            # Some need a library that this build of torch lacks.
            with contextlib.suppress(Exception):
                samples += itertools.islice(info.sample_inputs("cpu", dtype), 10 * most)
            for it in samples[:: len(samples) // most + 1]:
                yield partial(info.op, it.input, *it.args, **it.kwargs)
