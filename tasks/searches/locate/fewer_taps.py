"""Finds the taps that change a program, so that it can be measured with the others."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opgap.artifacts.records import Tap
from opgap.tasks.searches.subsets import narrow


@dataclass(frozen=True)
class TapChoice:
    harmless: list[Tap]
    disturbing: list[Tap]


def drop_disturbing_taps(
    taps: Sequence[Tap], is_harmless: Callable[[list[Tap]], bool], has_time: Callable[[], bool]
) -> TapChoice:
    """Bisects `taps`, which together are known to disturb. Each trial costs a lowering.

    Out of time, it returns those that have proved harmless so far.
    """
    kept = [tap for tap in taps if tap.is_model_output]
    rest = [tap for tap in taps if not tap.is_model_output]
    disturbing: list[Tap] = []

    def are_harmful(count: int) -> bool:
        return not is_harmless(kept + rest[:count])

    while rest and has_time():
        good, bad = narrow(
            0, len(rest), are_harmful, lambda *ends: sum(ends) // 2 if has_time() else None
        )
        kept += rest[:good]
        if bad - good > 1:
            break
        disturbing.append(rest[good])
        rest = rest[bad:]
        # A pattern that has disturbed twice is taken to do so in every layer that repeats it.
        patterns = Counter(tap.pattern for tap in disturbing)
        disturbing += [tap for tap in rest if patterns[tap.pattern] > 1]
        rest = [tap for tap in rest if patterns[tap.pattern] <= 1]
        if rest and has_time() and is_harmless(kept + rest):
            kept += rest
            break
    return TapChoice(kept, disturbing)
