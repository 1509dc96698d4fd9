"""Ranks the quantizers along one stream, such as a transformer's residual adds.

Each is first tried on inputs that its producers have rounded, which spares an operator that only
passes a coarse tensor on. But it also makes one look mild because the one before it is as bad. So
those that are culprits all the same are tried again, with everything else left in float.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from opgap.tasks.engine.blame.effects import Finding, select_culprits, try_alone
from opgap.tasks.engine.compare.sample_tensors import SampleTensors
from opgap.tasks.engine.compare.verdict import Judgement


def retry_neighbours(
    tensors_of: Callable[[int], SampleTensors], findings: Sequence[Finding], verdict: Judgement
) -> list[Finding]:
    selected = (it.suspect for it in select_culprits(findings, verdict.limit_db))
    groups = [it.group for it in selected if not it.is_fault and it.group.tap.scale is not None]
    nodes = {group.node for group in groups}
    followers = {group for group in groups if nodes.intersection(group.reads)}

    def again(finding: Finding) -> Finding:
        suspect = finding.suspect
        if suspect.is_fault or suspect.group not in followers:
            return finding
        alone = replace(suspect, has_float_inputs=True)
        return try_alone(tensors_of(suspect.sample), verdict, alone)

    return [*map(again, findings)]
