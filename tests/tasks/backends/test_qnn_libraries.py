"""Qualcomm's runner gets the libraries of the backend that the program was compiled for."""

import pytest

from opgap.configs.backends import target_of
from opgap.tasks.backends.qnn.runner import _needs
from opgap.tasks.devices.board_runner import Table


@pytest.mark.parametrize(
    ("backend", "soc", "names"),
    [
        ("htp", "SM8650", "Htp HtpPrepare HtpV75Stub System HtpV75Skel"),
        ("gpu", "SM8650", "Gpu System"),
        ("lpai", "SM8850", "Lpai LpaiStub System LpaiSkel"),
    ],
)
def test_by_executorchs_own_compile_specs(backend, soc, names):
    type(target_of("qnn")).set_up()
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils

    options = getattr(utils, f"generate_{backend}_compiler_spec")(*[False] * (backend == "htp"))
    (spec,) = utils.generate_qnn_executorch_compiler_spec(QcomChipset[soc], options)
    needs = _needs(Table(spec.value, 0), "aarch64-android")
    assert [it.rpartition("/libQnn")[2] for it in needs] == [f"{it}.so" for it in names.split()]
