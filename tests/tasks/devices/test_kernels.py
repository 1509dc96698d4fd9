"""Which of the wheel's libraries runs an operator."""

import re
from pathlib import Path

import pytest
from executorch import runtime

from opgap.tasks.devices.kernels import OPTIMIZED, by_library


def test_operators_are_sorted_into_their_libraries():
    names = "aten::add.out", "aten::div.out_mode", "aten::relu.out", "executorch_prim::mul.Scalar"
    assert by_library([*names, "quantized_decomposed::quantize_per_tensor.out"]) == {
        "optimized": ("aten::add.out",),
        "portable": ("aten::div.out_mode", "aten::relu.out"),
        "quantized": ("quantized_decomposed::quantize_per_tensor.out",),
    }


def test_the_list_of_optimized_kernels_is_what_the_wheel_links():
    libraries = Path(runtime.__file__).parents[1].glob("lib/libexecutorch_kernels_optimized.*")
    linked = {
        re.sub(r"(_scalar|_tensor|_dim)?_out$", "", name[: int(length)].decode()[4:])
        for library in libraries
        for length, name in re.findall(rb"8executor6native(\d+)(opt_\w+)", library.read_bytes())
    }
    assert linked == {name.lstrip("_") for name in OPTIMIZED}


@pytest.mark.parametrize("target", ["portable-fp32", "xnnpack-fp32"])
def test_a_cell_and_its_culprit_name_the_library(cases, target):
    cell = cases.cell(f"wrapped_index/{target}")
    assert "aten::sub.out" in cell.kernels["optimized"]
    assert "aten::remainder.Scalar_out" in cell.kernels["portable"]
    assert cell.culprits[0].kernels == ("portable",)
