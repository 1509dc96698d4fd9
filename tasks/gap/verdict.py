"""The shipped program's outputs against eager PyTorch's."""

from dataclasses import dataclass

from opgap.tasks.gap.metrics import Gap, measure, worst
from opgap.tasks.gap.sample import Evidence
from opgap.tasks.graphs.tensors import read_sequence


@dataclass(frozen=True)
class Verdict:
    samples: int
    limit_db: float
    by_output: list[Gap]
    failing_samples: list[int]
    """Worst first."""


def judge(evidence: Evidence, samples: int, limit_db: float) -> Verdict:
    gaps = []
    for sample in range(samples):
        eager = read_sequence(evidence.reference_tensors, "output", sample)
        shipped = read_sequence(evidence.device_tensors, "output", sample)
        gaps.append([measure(*pair) for pair in zip(eager, shipped, strict=True)])
    failing = [
        sample for sample in range(samples) if any(gap.problem(limit_db) for gap in gaps[sample])
    ]
    failing.sort(key=lambda sample: worst(gaps[sample]).rank_db)
    return Verdict(
        samples, limit_db, [worst(column) for column in zip(*gaps, strict=True)], failing
    )
