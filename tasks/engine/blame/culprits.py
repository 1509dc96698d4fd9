"""Puts findings into words: what is wrong, where, and what to do next."""

import math
from collections.abc import Iterator, Mapping, Sequence

from torch.fx import Node

from opgap.artifacts.report.schema import Cause, Culprit
from opgap.artifacts.report.wording import short_op
from opgap.artifacts.tables.placement import Placement
from opgap.configs.lowering_options import SHARED_STATE
from opgap.tasks.devices.kernels import kernel_text, libraries_behind
from opgap.tasks.engine.blame.case import Case
from opgap.tasks.engine.blame.effects import Finding, Suspect
from opgap.tasks.engine.blame.naming import culprit_of
from opgap.tasks.engine.blame.scales import clipped_channels, shared_scale
from opgap.tasks.engine.compare.groups import Group, lost_operators
from opgap.tasks.engine.compare.half.evaluation import harm_text
from opgap.tasks.engine.compare.measuring import Measurement
from opgap.tasks.engine.compare.overflow import HALF_MAX
from opgap.tasks.engine.compare.parts import Place, mean_power
from opgap.tasks.graphs.gaps import Gap
from opgap.tasks.graphs.operators import is_quantize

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


def describe_finding(
    case: Case, finding: Finding, saturation: tuple[float, float] | None
) -> Culprit:
    suspect, group = finding.suspect, finding.suspect.group
    describe = _random if group.is_random else _fault if suspect.is_fault else _rounding
    overflow = suspect.measurement.overflow
    cause, what, advice = _overflow(overflow) if overflow else describe(case, suspect)
    handles = _members(case, group)
    if case.target.is_quantized and not suspect.is_fault:
        lost = lost_operators(case.lowered[group.tap.method], case.reference[group.tap.method])
        if dropped := [it for it in handles if it in lost]:
            what = "The quantizer dropped it from the graph."
            handles, advice = dropped, _QUANTIZER_BUG
    if cause == "quantization" and not saturation and (shared := _shared_scale(case, group)):
        (handles, what), advice = shared, _APART
    if saturation:
        peak, bound = saturation
        what += f" It saturates: a value of {peak:.3g} meets a range that ends at {bound:.3g}."
    if branch := case.by_handle[handles[0]].branch:
        parent, _, part = branch.partition(":")
        loop = short_op(case.by_handle[int(parent)].op).removesuffix("_impl")
        where = f"body of a {loop}" if part == "body" else f"{part} branch of a torch.cond"
        what += f" It is in the {where}."
    return culprit_of(
        case.by_handle,
        handles,
        cause,
        what,
        advice,
        suspect.sample,
        finding.effect.sqnr_db,
        overflow_value=overflow,
        kernels=libraries_behind(case.target, case.placements, group.handles),
        reads_unset_buffer=_unset_buffer(case, suspect) is not None,
        first_call=finding.first_call,
        effect_kl=finding.kl,
        saturates=saturation is not None,
        is_rounding=not suspect.is_fault,
        half_sum=None if suspect.is_fault or overflow else suspect.measurement.half_sum,
        is_hidden=not (case.verdict.failing_samples or finding.fails_alone),
    )


def describe_jump(case: Case, group: Group, arriving_db: float, gap: Gap, place: Place) -> Culprit:
    what = (
        "No operator's own error explains the gap. The error against float grows most here,"
        f" from {arriving_db:.1f} dB to {_describe(gap)}."
    )
    advice = "Look at its inputs' layout and conditioning, with 'opgap show --handle'."
    handles, effect_db, (sample, call) = _members(case, group), case.verdict.overall.sqnr_db, place
    return culprit_of(
        case.by_handle, handles, "interaction", what, advice, sample, effect_db, first_call=call
    )


def describe_export_gap(case: Case, gap: Gap, place: Place) -> Culprit:
    (sample, call), module = place, case.model.facts.diverging_module
    method = case.model.facts.calls_of(sample)[call]
    rows = [row for row in case.operators if row.method == method]
    inside = [row for row in rows if f"{row.module}.".startswith(f"{module}.")] or rows
    own = [row for row in inside if row.module == module] or inside
    advice = "Look for Python state, branches on is_exporting(), or values that tracing freezes."
    what = "The exported program already differs from eager PyTorch here, before any backend."
    handles = [row.debug_handle for row in [row for row in own if row.is_compute] or own]
    return culprit_of(
        case.by_handle, handles, "export", what, advice, sample, gap.sqnr_db, first_call=call
    )


def describe_unshared_state(case: Case) -> Iterator[Culprit]:
    """Buffers that the first failing call reads, and that another method wrote to its own copy."""
    if case.shares_state or not case.verdict.failing_samples:
        return
    sample = case.verdict.failing_samples[0]
    call = case.verdict.first_failing_calls(sample)[0]
    *earlier, method = case.model.facts.calls_of(sample)[: call + 1]
    read = {name for name, node in case.reference[method].buffers.items() if node.users}
    for row in case.operators:
        if row.writes in read and row.method in {*earlier} - {method}:
            what = (
                f"{row.method} writes the buffer '{row.writes}', and {method} reads it. But the"
                " program gives each method a copy of its own."
            )
            advice, effect_db = f"Lower with {SHARED_STATE.code}.", case.verdict.overall.sqnr_db
            culprit = culprit_of(
                case.by_handle, [row.debug_handle], "pass", what, advice, sample, effect_db
            )
            yield culprit.model_copy(update={"first_call": call, "pass_name": "MemoryPlanningPass"})


def describe_harmless_errors(case: Case, measured: Mapping[Group, Measurement]) -> Iterator[str]:
    """Errors inside a cell that passes, which are too small or too harmless to fail it."""

    def name(groups: Sequence[Group]) -> str:
        rows = [case.by_handle[it] for it in _members(case, groups[0])]
        more = f", like {len(groups) - 1} more," if len(groups) > 1 else ""
        what = f"{' + '.join(short_op(it.op) for it in rows)} in {rows[0].module or '(root)'}"
        return f"Operator {groups[0].tap.debug_handle} ({what}){more}"

    if overflows := [group for group, it in measured.items() if it.overflow]:
        yield (
            f"{name(overflows)} leaves the range of fp16 with"
            f" {measured[overflows[0]].overflow:.6g}, which does the outputs no harm."
        )
    if faults := [group for group, it in measured.items() if it.is_fault and not it.overflow]:
        yield f"{name(faults)} is wrong beyond rounding, though the outputs pass."


def _shared_scale(case: Case, group: Group) -> tuple[list[int], str] | None:
    parts = case.verdict.failing_parts
    by_join = {part.join: part for part in reversed(parts) if part.join}
    if found := shared_scale(case.lowered[group.tap.method], group, by_join):
        (join, scale), part = found, by_join[found[0]]
        size = math.sqrt(mean_power([*part.gaps.values()]))
        return [join], (
            f"All of its output has one scale, with steps of {scale:.3g}. That is too coarse for"
            f" {part.name}, whose values are about {size:.3g} in size."
        )
    if group.tap.scale and any(part.collapse for part in parts):
        return _members(case, group), (
            f"All channels of its output share one scale, with steps of {group.tap.scale:.3g}."
            " That is too coarse for the small ones."
        )
    return None


def _members(case: Case, group: Group) -> list[int]:
    rows = [case.by_handle[handle] for handle in group.handles]
    own = [row for row in rows if row.is_compute or row.writes]
    # Which of two writes comes first decides what is copied from one buffer to the other.
    copied = _state_read_by(case, group) if group.writes else ()
    others = [it for it in case.operators if it.writes in copied and it not in own]
    own += (row for row in others if row.method == group.tap.method)
    return [row.debug_handle for row in own] or [group.tap.debug_handle]


def _written_state(case: Case) -> set[str]:
    return {row.writes for row in case.operators if row.writes}


def _state_read_by(case: Case, group: Group) -> list[str]:
    names, state = case.lowered[group.tap.method].buffer_names, _written_state(case)
    return [names[node] for node in group.reads if names.get(node) in state]


def _random(case: Case, suspect: Suspect) -> tuple[Cause, str, str]:
    if not any("dropout" in case.by_handle[it].op for it in suspect.group.handles):
        advice = "Pass the random numbers in as an input."
        return "export", "It draws random numbers, which differ on the device.", advice
    advice = "Call .eval() before export, and give dropout training=self.training."
    if case.target.lowered_by and case.target.is_quantized:
        advice += " After QAT, call torchao's move_exported_model_to_eval() on the converted model."
    return "export", "It is still in training mode, so it draws random numbers.", advice


def _fault(case: Case, suspect: Suspect) -> tuple[Cause, str, str]:
    group, local = suspect.group, suspect.measurement.local
    places = (case.placements.get(handle, Placement()) for handle in group.handles)
    is_delegated, who = any(it.partition is not None for it in places), case.target.title
    if not is_delegated:
        kernels = libraries_behind(case.target, case.placements, group.handles)
        who = case.target.cpu_title.format(kernel_text(kernels))
    what = f"{who} disagrees with PyTorch on the same inputs: {_describe(local)}."
    if buffer := _unset_buffer(case, suspect):
        return (
            "backend",
            f"It reads the mutable buffer '{buffer}', whose initial value ExecuTorch does not"
            f" store: {_describe(local)}.",
            "Lower with InitializedMutableBufferPass"
            + ", and set 'initialize_buffers: true' on the target" * (not case.target.lowered_by)
            + ".",
        )
    if group.writes:
        return "backend", *_wrong_write(case, suspect)
    if state := _state_read_by(case, group):
        what += f" It reads the mutable buffer '{state[0]}'."
    advice = f"Write it with other operators. {_REPORT_IT}"
    if is_delegated:
        handles = _members(case, group)
        how = case.target.how_to_exclude(case.name, handles[-1])
        known = case.target.known_fault([case.by_handle[it].op for it in handles])
        advice = known or f"Rewrite it, or {how}. {_REPORT_IT}"
    if any(handle in case.hiding_handles for handle in group.handles):
        what += " The result changes when opgap reads the tensors between these operators."
        return "interaction", what, advice
    return "backend", what, advice


def _wrong_write(case: Case, suspect: Suspect) -> tuple[str, str]:
    group, measured = suspect.group, suspect.measurement
    what = (
        f"After call {measured.call}, {_place(group)} does not hold what the model wrote to"
        f" it: {_describe(measured.local)}."
    )
    advice = "Write it in another way, as by an index or from a computed copy."
    if copied := [name for name in _state_read_by(case, group) if name != group.writes]:
        what += f" That comes from the buffer '{copied[0]}', which the call also writes to."
        advice = "Keep both in one buffer, and write it once."
    return what, f"{advice} {_REPORT_IT}"


def _rounding(case: Case, suspect: Suspect) -> tuple[Cause, str, str]:
    group, measured = suspect.group, suspect.measurement
    own = measured.quantization
    if measured.half_sum is not None:
        harm = harm_text(measured.half_sum)
        what = f"It {harm}. Against PyTorch, this core has {_describe(measured.local)}."
        if measured.half_sum and measured.local.nonfinite_mismatches:
            what = f"It {harm}, which leaves that range (±{HALF_MAX:,.0f}) on its way."
        what += " x86 computes it in float32."
        return "quantization", what, "Keep this layer in float32, as 'opgap fix' does."
    if own is None or own.is_exact:
        is_float = own is None and measured.local.max_steps is None
        return (
            "interaction" if is_float else "quantization",
            f"Its error is only rounding ({_describe(measured.local)}), which the operators"
            " after it let through or magnify.",
            "Make the later operators less sensitive to it, or lower min_sqnr_db.",
        )
    if case.target.is_quantized:
        result = f"what it leaves in {_place(group)}" if group.writes else "its output"
        what = f"Quantized alone, {result} is {_describe(own)} from float."
        if frozen := sorted(group.frozen & _written_state(case)):
            what += f" The quantizer has made a constant of what it reads from '{frozen[0]}'."
            return "quantization", what, _IN_PLACE
        if channels := clipped_channels(case.lowered[group.tap.method], group.handles):
            more = f", like {len(channels) - 1} more," * (len(channels) > 1)
            what += (
                f" The bias of channel {channels[0]}{more} overflows its 32 bits: it shares the"
                " scale of that channel's weights, which are nearly zero."
            )
            can_share = "per_tensor" in getattr(case.target, "granularities", ())
            return "overflow", what, _ONE_SCALE if can_share else _PRUNE
        if group.writes and not group.quantizers:
            what += " The quantizer has made an in-place operator work on a copy."
            return "quantization", what, _IN_PLACE
        # A user's own quantization may compute its scales at run time, or have only weights'.
        is_static = any(map(_has_a_fixed_scale, case.lowered[group.tap.method].calls))
        is_calibrated = is_static if case.target.lowered_by else case.target.is_calibrated
        advice = case.target.how_to_keep_in_float if is_calibrated else _MORE_BITS
        advice = _QUANTIZER_BUG if case.is_rewritten else advice
        return "quantization", what, advice
    what = f"In {case.target.precision} alone, its output is {_describe(own)} from float32."
    return "quantization", what, "Keep this layer in float32."


def _has_a_fixed_scale(node: Node) -> bool:
    return is_quantize(node) and isinstance(node.args[1], float)


def _unset_buffer(case: Case, suspect: Suspect) -> str | None:
    program = case.lowered[suspect.group.tap.method]
    if case.target.initialize_buffers or not suspect.is_fault:
        return None
    earlier = case.model.facts.calls_of(suspect.sample)[: suspect.measurement.call]
    written = {name for method in earlier for name in case.lowered[method].updates}
    read = {program.buffer_names.get(node): node for node in suspect.group.reads}
    state = {*case.model.facts.state, *program.state.values()} - written
    return next(
        (it for it in sorted(state) if it in read and program.constants[read[it]].any()), None
    )


def _overflow(value: float) -> tuple[Cause, str, str]:
    what = f"It reaches {value:.6g}, beyond the range of fp16 (±{HALF_MAX:,.0f})."
    return "overflow", what, "Scale its inputs down, or keep this layer in float32."


def _place(group: Group) -> str:
    name = str(group.writes)
    return name if " " in name else f"the buffer '{name}'"


def _describe(gap: Gap) -> str:
    if gap.sqnr_db is None or gap.mismatches or gap.nonfinite_mismatches:
        return str(gap.problem(0.0))
    steps = f", up to {gap.max_steps:.0f} quantization steps" if gap.max_steps else ""
    return f"{gap.sqnr_db:.1f} dB{steps}"
