"""Puts findings into words: what is wrong, where, and what to do next."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from opgap.artifacts.facts import ModelFacts
from opgap.artifacts.report.schema import Cause, Culprit
from opgap.artifacts.report.wording import short_op
from opgap.artifacts.tables.placement import Placement
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.targets import Target
from opgap.tasks.devices.kernels import kernel_text, libraries_behind
from opgap.tasks.engine.blame.biases import clipped_channels
from opgap.tasks.engine.blame.effects import Finding
from opgap.tasks.engine.blame.naming import culprit_of
from opgap.tasks.engine.blame.scales import shared_scale
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.engine.compare.measuring import Measurement
from opgap.tasks.engine.compare.overflow import HALF_MAX
from opgap.tasks.engine.compare.parts import PartGaps, mean_power
from opgap.tasks.graphs.gaps import Gap
from opgap.tasks.graphs.program import Methods

_REPORT_IT = "Then report it to ExecuTorch."
_MORE_BITS = "Give the most harmful layers more bits, or let 'opgap fix' leave them in float."
_ONE_SCALE = (
    "Give this layer's weights one scale with the override 'per_tensor', as 'opgap fix' does, or"
    " prune the channel."
)
_APART = (
    "Return the large and the small values as separate outputs, bring them to one range, or let"
    " 'opgap fix' leave this operator in float."
)
_PRUNE = "Prune that channel, or add its bias outside the layer. More bits would make it worse."
_IN_PLACE = (
    "Compute the new state without in-place operators, and store it with copy_() in each method"
    " that reads it. Calibrate on sequences of calls."
)
_QUANTIZER_BUG = (
    "Calibration cannot fix this. Write these layers another way, and report it to torchao."
)


@dataclass(frozen=True)
class CulpritDescriber:
    model: str
    facts: ModelFacts
    target: Target
    methods: Methods
    """The target's."""
    operators: dict[int, HandleRow]
    placements: dict[int, Placement]
    hiding_handles: Collection[int]
    """Operators at which a tap made the gap go away."""
    lost_handles: Collection[int]
    is_rewritten: bool
    failing_parts: Sequence[PartGaps]

    def culprit(self, finding: Finding, saturation: tuple[float, float] | None) -> Culprit:
        group = finding.suspect.group
        describe = self._fault if finding.suspect.is_fault else self._rounding
        overflow = finding.suspect.measurement.overflow
        cause, what, advice = _overflow(overflow) if overflow else describe(finding)
        rows = self._members(group)
        lost = [row for row in rows if row.debug_handle in self.lost_handles]
        if lost and self.target.is_quantized and not finding.suspect.is_fault:
            rows, what, advice = lost, "The quantizer dropped it from the graph.", _QUANTIZER_BUG
        if cause == "quantization" and not saturation and (shared := self._shared_scale(group)):
            rows, what, advice = shared
        if saturation:
            what += " It saturates: a value of {:.3g} meets a range that ends at {:.3g}.".format(
                *saturation
            )
        if rows[0].branch:
            parent, _, part = rows[0].branch.partition(":")
            loop = short_op(self.operators[int(parent)].op).removesuffix("_impl")
            where = f"body of a {loop}" if part == "body" else f"{part} branch of a torch.cond"
            what += f" It is in the {where}."
        culprit = _culprit(
            rows, cause, finding.effect.sqnr_db, finding.suspect.sample, what, advice
        )
        is_unset = self._unset_buffer(finding) is not None
        return culprit.model_copy(
            update={
                "overflow_value": overflow,
                "kernels": self._kernels(group),
                "reads_unset_buffer": is_unset,
                "first_call": finding.first_call,
                "effect_kl": finding.kl,
                "saturates": saturation is not None,
                "is_rounding": not finding.suspect.is_fault,
            }
        )

    def unexplained_culprit(
        self, group: Group, arriving_db: float, gap: Gap, observed: Gap, sample: int
    ) -> Culprit:
        what = (
            "No operator's own error explains the gap. The error against float grows most here,"
            f" from {arriving_db:.1f} dB to {_describe(gap)}."
        )
        advice = "Look at its inputs' layout and conditioning, with 'opgap show --handle'."
        return _culprit(self._members(group), "interaction", observed.sqnr_db, sample, what, advice)

    def _shared_scale(self, group: Group) -> tuple[list[HandleRow], str, str] | None:
        by_join = {part.join: part for part in reversed(self.failing_parts) if part.join}
        if found := shared_scale(self.methods[group.tap.method], group, by_join):
            row, part = self.operators[found[0]], by_join[found[0]]
            size = math.sqrt(mean_power([*part.gaps.values()]))
            what = (
                f"All of its output has one scale, with steps of {found[1]:.3g}. That is too"
                f" coarse for {part.name}, whose values are about {size:.3g} in size."
            )
            return [row], what, _APART
        if group.tap.scale and any(part.collapse for part in self.failing_parts):
            what = (
                f"All channels of its output share one scale, with steps of {group.tap.scale:.3g}."
                " That is too coarse for the small ones."
            )
            return self._members(group), what, _APART
        return None

    def _kernels(self, group: Group) -> tuple[str, ...]:
        return libraries_behind(self.target, self.placements, group.handles)

    def _members(self, group: Group) -> list[HandleRow]:
        rows = [self.operators[handle] for handle in group.handles]
        own = [row for row in rows if row.is_compute or row.writes]
        # Which of two writes comes first decides what is copied from one buffer to the other.
        copied = self._state_read_by(group) if group.writes else ()
        others = [it for it in self.operators.values() if it.writes in copied and it not in own]
        own += (row for row in others if row.method == group.tap.method)
        return own or [self.operators[group.tap.debug_handle]]

    @functools.cached_property
    def _state(self) -> set[str]:
        return {row.writes for row in self.operators.values() if row.writes}

    def _state_read_by(self, group: Group) -> list[str]:
        names = self.methods[group.tap.method].buffer_names
        return [names[node] for node in group.reads if names.get(node) in self._state]

    def export_culprit(self, module: str, method: str, gap: Gap, sample: int, call: int) -> Culprit:
        rows = [row for row in self.operators.values() if row.method == method]
        inside = [row for row in rows if f"{row.module}.".startswith(f"{module}.")] or rows
        own = [row for row in inside if row.module == module] or inside
        advice = (
            "Look for Python state, branches on is_exporting(), or values that tracing freezes."
        )
        what = "The exported program already differs from eager PyTorch here, before any backend."
        own = [row for row in own if row.is_compute] or own
        culprit = _culprit(own, "export", gap.sqnr_db, sample, what, advice)
        return culprit.model_copy(update={"first_call": call})

    def doubts(self, totals: dict[Group, Measurement | str]) -> Iterator[str]:
        """Errors inside a cell that passes, which are too small or too harmless to fail it."""
        measured = {
            group: total for group, total in totals.items() if isinstance(total, Measurement)
        }
        overflows = [group for group, total in measured.items() if total.overflow]
        faults = [
            group for group, total in measured.items() if total.is_fault and not total.overflow
        ]
        if overflows:
            yield (
                f"{self._name(overflows)} leaves the range of fp16 with"
                f" {measured[overflows[0]].overflow:.6g}, which does the outputs no harm."
            )
        if faults:
            yield f"{self._name(faults)} is wrong beyond rounding, though the outputs pass."

    def _name(self, groups: Sequence[Group]) -> str:
        row = self.operators[groups[0].tap.debug_handle]
        more = f", like {len(groups) - 1} more," if len(groups) > 1 else ""
        return f"Operator {row.debug_handle} ({short_op(row.op)} in {row.module or '(root)'}){more}"

    def _fault(self, finding: Finding) -> tuple[Cause, str, str]:
        group, local = finding.suspect.group, finding.suspect.measurement.local
        is_delegated = any(
            self.placements.get(handle, Placement()).partition is not None
            for handle in group.handles
        )
        who = self.target.title
        if not is_delegated:
            who = self.target.cpu_title.format(kernel_text(self._kernels(group)))
        what = f"{who} disagrees with PyTorch on the same inputs: {_describe(local)}."
        if group.is_random:
            advice = (
                "Pass the random numbers in as an input, or give dropout training=self.training."
            )
            return "export", "It draws random numbers, which differ on the device.", advice
        if buffer := self._unset_buffer(finding):
            return (
                "backend",
                f"It reads the mutable buffer '{buffer}', whose initial value ExecuTorch does not"
                f" store: {_describe(local)}.",
                "Lower with InitializedMutableBufferPass, and set 'initialize_buffers: true' on"
                " the target.",
            )
        if group.writes:
            return "backend", *self._wrong_write(finding)
        if state := self._state_read_by(group):
            what += f" It reads the mutable buffer '{state[0]}'."
        advice = f"Write it with other operators. {_REPORT_IT}"
        if is_delegated:
            how = self.target.how_to_exclude(self.model, self._members(group)[-1].debug_handle)
            known = self.target.known_fault([row.op for row in self._members(group)])
            advice = known or f"Rewrite it, or {how}. {_REPORT_IT}"
        if any(handle in self.hiding_handles for handle in group.handles):
            return (
                "interaction",
                f"{what} A tap between these operators changes the result.",
                advice,
            )
        return "backend", what, advice

    def _wrong_write(self, finding: Finding) -> tuple[str, str]:
        group, measured = finding.suspect.group, finding.suspect.measurement
        what = (
            f"After call {measured.call}, {_place(group)} does not hold what the model wrote to"
            f" it: {_describe(measured.local)}."
        )
        advice = "Write it in another way, as by an index or from a computed copy."
        if copied := [name for name in self._state_read_by(group) if name != group.writes]:
            what += f" That comes from the buffer '{copied[0]}', which the call also writes to."
            advice = "Keep both in one buffer, and write it once."
        return what, f"{advice} {_REPORT_IT}"

    def _rounding(self, finding: Finding) -> tuple[Cause, str, str]:
        group, measured = finding.suspect.group, finding.suspect.measurement
        own = measured.quantization
        if own is None or own.is_exact:
            is_float = own is None and measured.local.max_steps is None
            return (
                "interaction" if is_float else "quantization",
                f"Its error is only rounding ({_describe(measured.local)}), which the operators"
                " after it let through or magnify.",
                "Make the later operators less sensitive to it, or lower min_sqnr_db.",
            )
        if self.target.is_quantized:
            result = f"what it leaves in {_place(group)}" if group.writes else "its output"
            what = f"Quantized alone, {result} is {_describe(own)} from float."
            if frozen := sorted(group.frozen & self._state):
                what += f" The quantizer has made a constant of what it reads from '{frozen[0]}'."
                return "quantization", what, _IN_PLACE
            if channels := clipped_channels(self.methods[group.tap.method], group.handles):
                more = f", like {len(channels) - 1} more," * (len(channels) > 1)
                what += (
                    f" The bias of channel {channels[0]}{more} overflows its 32 bits: it shares the"
                    " scale of that channel's weights, which are nearly zero."
                )
                can_share = "per_tensor" in getattr(self.target, "granularities", ())
                return "overflow", what, _ONE_SCALE if can_share else _PRUNE
            if group.writes and not group.quantizers:
                what += " The quantizer has made an in-place operator work on a copy."
                return "quantization", what, _IN_PLACE
            advice = self.target.how_to_keep_in_float if self.target.is_calibrated else _MORE_BITS
            advice = _QUANTIZER_BUG if self.is_rewritten else advice
            return "quantization", what, advice
        what = f"In {self.target.precision} alone, its output is {_describe(own)} from float32."
        return "quantization", what, "Keep this layer in float32."

    def _unset_buffer(self, finding: Finding) -> str | None:
        suspect, program = finding.suspect, self.methods[finding.suspect.group.tap.method]
        if self.target.initialize_buffers or not suspect.is_fault:
            return None
        earlier = self.facts.calls_of(suspect.sample)[: suspect.measurement.call]
        written = {name for method in earlier for name in self.methods[method].updates}
        read = {program.buffer_names.get(node): node for node in suspect.group.reads}
        state = {*self.facts.state, *program.state.values()} - written
        return next(
            (it for it in sorted(state) if it in read and program.constants[read[it]].any()), None
        )


def _overflow(value: float) -> tuple[Cause, str, str]:
    what = f"It reaches {value:.6g}, beyond the range of fp16 (±{HALF_MAX:,.0f})."
    return "overflow", what, "Scale its inputs down, or keep this layer in float32."


def _place(group: Group) -> str:
    name = str(group.writes)
    return name if " " in name else f"the buffer '{name}'"


def _culprit(
    rows: Sequence[HandleRow],
    cause: Cause,
    effect_db: float | None,
    sample: int,
    finding: str,
    advice: str,
) -> Culprit:
    by_handle = {row.debug_handle: row for row in rows}
    return culprit_of(by_handle, [*by_handle], cause, finding, advice, sample, effect_db)


def _describe(gap: Gap) -> str:
    if gap.sqnr_db is None or gap.mismatches or gap.nonfinite_mismatches:
        return str(gap.problem(0.0))
    steps = f", up to {gap.max_steps:.0f} quantization steps" if gap.max_steps else ""
    return f"{gap.sqnr_db:.1f} dB{steps}"
