"""One metric of the float model and of a device, and how sure its samples make that."""

import functools
import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from opgap.artifacts.report.metrics import MetricReport
from opgap.configs.metrics import Metric

Figure = Callable[[npt.NDArray[Any]], float]
"""Of the items with these numbers, which may repeat."""
_RESAMPLES, _FEWEST_RESAMPLES, _RESAMPLING_SECONDS = 1000, 40, 20.0
FEWEST_SAMPLES = 20
_RUINED_RESAMPLES, _RUINED_SPREADS = 20, 2.5
# A drop of one in a hundred is 0.010000000000000009.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Score:
    name: str
    metric: Metric
    samples: Sequence[int]
    """That of each item."""
    of_reference: Figure
    of_device: Figure
    is_proportion: bool = False
    """Each item is right or wrong."""

    @classmethod
    def of(
        cls,
        name: str,
        metric: Metric,
        samples: Sequence[int],
        of_reference: Figure,
        of_device: Figure,
        is_proportion: bool = False,
    ) -> "Score":
        """With a percentile, its figures are chosen among those of the single items."""
        if not metric.percentile:
            return cls(name, metric, samples, of_reference, of_device, is_proportion)
        sign, items = -1 if metric.lower_is_better else 1, np.arange(len(samples))[:, None]
        right, wrong = (sign * np.array([*map(it, items)]) for it in (of_reference, of_device))
        wrong[np.isnan(wrong) & ~np.isnan(right)] = -math.inf

        def reached(each: npt.NDArray[np.float64], items: npt.NDArray[Any]) -> float:
            # A picture without boxes has no figure.
            ranked = -np.sort(-each[items][~np.isnan(each[items])])
            at = math.ceil(len(ranked) * (metric.percentile or 0) / 100 - _ROUNDING) - 1
            return sign * float(ranked[at]) if len(ranked) else math.nan

        of_reference, of_device = (functools.partial(reached, it) for it in (right, wrong))
        return cls(name, metric, samples, of_reference, of_device)

    def on(self, samples: Collection[int]) -> "Score":
        kept = np.flatnonzero(np.isin(self.samples, [*samples]))
        return replace(
            self,
            samples=[self.samples[at] for at in kept.tolist()],
            of_reference=lambda items: self.of_reference(kept[items]),
            of_device=lambda items: self.of_device(kept[items]),
        )

    @property
    def count(self) -> int:
        return len(self.samples)

    @functools.cached_property
    def reference(self) -> float:
        return self.of_reference(np.arange(self.count))

    @functools.cached_property
    def device(self) -> float:
        return self.of_device(np.arange(self.count))

    @property
    def loss(self) -> float:
        """How much worse the device is than the float model."""
        loss = self._sign * (self.reference - self.device)
        return math.inf if math.isnan(loss) else loss

    @property
    def allowance(self) -> float:
        """The most that it may lose. Below 0 if the float model itself misses the limit."""
        bound = self.metric.bound
        limits = (
            self.metric.worsening,
            None if bound is None else self._sign * (self.reference - bound),
        )
        return min((it for it in limits if it is not None), default=math.inf)

    @property
    def holds(self) -> bool:
        return self.loss <= self.allowance + _ROUNDING

    @property
    def is_safe(self) -> bool:
        """It should hold on other samples too. A gain is luck, and earns no room."""
        spread = float(np.std(self._resampled[:, 0] - self._resampled[:, 1]))
        return self.holds and max(self.loss + spread, 2 * spread) <= self.allowance

    @property
    def surely_misses(self) -> bool:
        """By more than other samples could make up for."""
        if self.holds or math.isinf(self.loss):
            return not self.holds
        reference, device = self._resample(_RUINED_RESAMPLES).T
        return not self.loss - _RUINED_SPREADS * np.std(reference - device) <= self.allowance

    def report(self) -> MetricReport:
        interval, change = self._intervals()
        limits = [(self.metric.bound, interval)]
        if (worsening := self.metric.worsening) is not None:
            limits.append((-self._sign * worsening, change))
        is_open = any(it is not None and ends and ends[0] < it < ends[1] for it, ends in limits)
        return MetricReport(
            name=self.name,
            reference=self.reference,
            device=self.device,
            holds=self.holds,
            samples=self.count,
            interval=interval,
            change_interval=change,
            lower_is_better=self.metric.lower_is_better,
            max_worsening=worsening,
            bound=self.metric.bound,
            percentile=self.metric.percentile,
            too_few_samples=self.count < FEWEST_SAMPLES or is_open,
        )

    @property
    def _sign(self) -> int:
        return -1 if self.metric.lower_is_better else 1

    def _intervals(self) -> tuple[tuple[float, float] | None, tuple[float, float] | None]:
        """95%, of the device's figure and of its difference from the float model's."""
        from scipy.stats import binomtest

        reference, device = self._resampled.T
        interval, change = _middle(device), _middle(device - reference)
        if self.is_proportion and change:
            hits = round(self.device * self.count)
            interval = binomtest(hits, self.count).proportion_ci(method="wilson")[:2]
            # Where no answer changed, resampling sees no doubt. This is the rule of three.
            doubt = min(3 / self.count, 1.0)
            change = (-doubt, doubt) if change == (0, 0) else change
        return interval, change

    @functools.cached_property
    def _resampled(self) -> npt.NDArray[np.float64]:
        return self._resample(_RESAMPLES)

    def _resample(self, most: int) -> npt.NDArray[np.float64]:
        """Both figures on the same draws. A slow function of the user's gets fewer."""
        random, deadline = np.random.default_rng(0), time.monotonic() + _RESAMPLING_SECONDS
        pairs: list[tuple[float, float]] = []
        while len(pairs) < (most if time.monotonic() < deadline else min(most, _FEWEST_RESAMPLES)):
            drawn = random.integers(self.count, size=self.count)
            try:
                pairs.append((self.of_reference(drawn), self.of_device(drawn)))
            except Exception:
                # A draw may lack a class that the user's function needs.
                pairs.append((math.nan, math.nan))
        found = np.array(pairs)
        is_finite = np.isfinite(found).all(1)
        return found[is_finite] if is_finite.any() else found


def _middle(values: npt.NDArray[np.float64]) -> tuple[float, float] | None:
    low, high = np.percentile(values, [2.5, 97.5]) if np.isfinite(values).all() else (None, None)
    return None if low is None or high is None else (float(low), float(high))
