"""Gives floats to a program that takes and returns integers, as its app would."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from opgap.configs.targets import FORWARD
from opgap.tasks.devices.base import NO_HINTS, Execution, Hints, Session
from opgap.tasks.devices.board_runner import DTYPES
from opgap.tasks.devices.contents import MethodContents
from opgap.tasks.graphs.samples import Call

# The constant methods that ExecuTorch's QuantizeInputs and QuantizeOutputs add.
_SETTING = re.compile(r"(?:(.+)_)?(input|output)(\d+)_(scale|zp|quant_min|quant_max|dtype)")


class Border(NamedTuple):
    scale: float
    zp: int
    quant_min: int
    quant_max: int
    dtype: int

    def quantize(self, value: torch.Tensor) -> torch.Tensor:
        steps = (value.float() * (1 / self.scale)).round() + self.zp
        return steps.clamp(self.quant_min, self.quant_max).to(getattr(torch, DTYPES[self.dtype]))

    def dequantize(self, value: torch.Tensor) -> torch.Tensor:
        return (value.float() - self.zp) * self.scale

    def fits(self, value: Any) -> bool:
        return getattr(value, "dtype", None) is getattr(torch, DTYPES[self.dtype])


Borders = Mapping[tuple[str, str, int], Border]
"""By method, `input` or `output`, and position."""


def borders_in(contents: Mapping[str, MethodContents]) -> Borders:
    found: dict[tuple[str, str, int], dict[str, Any]] = defaultdict(dict)
    for name, method in contents.items():
        if (match := _SETTING.fullmatch(name)) and method.constant is not None:
            found[match[1] or FORWARD, match[2], int(match[3])][match[4]] = method.constant
    return {at: Border(**it) for at, it in found.items() if len(it) == len(Border._fields)}


def quantized(borders: Borders, call: Call) -> Call:
    inputs = [
        border.quantize(it) if (border := borders.get((call.method, "input", at))) else it
        for at, it in enumerate(call.inputs)
    ]
    return Call(call.method, inputs)


@dataclass
class WithBorders:
    inner: Session
    borders: Borders

    def call(self, method: str, inputs: Sequence[Any], hints: Hints = NO_HINTS) -> Execution:
        earlier, later = (
            [quantized(self.borders, call) for call in it] for it in (hints.earlier, hints.later)
        )
        hints = replace(hints, earlier=earlier, later=later)
        execution = self.inner.call(*quantized(self.borders, Call(method, inputs)), hints)
        outputs = [*execution.outputs]
        own = {at[2]: it for at, it in self.borders.items() if at[:2] == (method, "output")}
        # Their numbers count the graph's writes to buffers, which a runtime may not return.
        for shift in range(min(own, default=-1) + 1):
            found = [outputs[at - shift : at - shift + 1] for at in own]
            if all(it and border.fits(*it) for it, border in zip(found, own.values(), strict=True)):
                for at, border in own.items():
                    outputs[at - shift] = border.dequantize(outputs[at - shift])
                break
        return replace(execution, outputs=outputs)

    def reset(self) -> None:
        self.inner.reset()
