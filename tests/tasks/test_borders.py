"""A program that takes and returns integers."""

from types import SimpleNamespace

import pytest
import torch

from opgap.tasks.devices.base import Execution
from opgap.tasks.devices.borders import Border, WithBorders


@pytest.mark.parametrize("writes", [0, 1, 3])
def test_each_output_gets_its_own_scale_whatever_the_program_writes_to(writes):
    steps = torch.tensor([4], dtype=torch.int8)
    inner = SimpleNamespace(call=lambda *given: Execution([steps, torch.tensor([7.0]), steps], 0))
    scales = {("forward", "output", at + writes): Border(at + 1, 1, -128, 127, 1) for at in (0, 2)}
    outputs = WithBorders(inner, scales).call("forward", []).outputs
    assert [it.item() for it in outputs] == [3, 7, 9]
