"""opgap.check and assert_matches, on objects of the test's own process."""

import sys

import pytest
import torch
from torch import nn

import opgap
from opgap.testing import OpgapWarning, assert_matches
from tests.helpers import opgap_command
from tests.models import cases, ruined


def test_a_local_class_is_checked_and_left_as_it_was():
    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.dropout = nn.Linear(8, 8), nn.Dropout()

        def forward(self, x, *, gain):
            return self.dropout(self.layer(x)) * gain

    model, inputs = Local(), {"x": torch.randn(2, 8), "gain": torch.ones(8)}
    state = torch.get_rng_state()
    cell = assert_matches(model, inputs, target="xnnpack-fp16")
    assert (cell.name, cell.operators.measured) == ("Local/xnnpack-fp16", cell.operators.total)
    assert (model.dropout.training, model.layer.weight.dtype) == (True, torch.float32)
    assert torch.equal(state, torch.get_rng_state())


def test_a_gap_fails_the_assertion_with_its_culprit():
    with pytest.raises(AssertionError, match=r"upsample_bilinear2d in module 3 .* cause: backend"):
        assert_matches(*cases.fractional_resize())


def test_the_assertion_passes_on_its_warnings():
    with pytest.warns(OpgapWarning, match="opgap added 3 seeded random"):
        assert_matches(nn.Linear(4, 4), torch.zeros(1, 4))
    with pytest.raises(AssertionError, match=r"(?s)upsample_bilinear2d.*Warning: .* hardly vary"):
        assert_matches(*ruined.resize_behind_zeros())


def test_a_backends_abort_is_a_result_and_this_process_lives():
    cell = opgap.check(*cases.prelu_on_sequence())
    assert (cell.verdict, cell.culprits[0].ops) == ("error", ("aten.prelu.default",))


def test_a_model_that_does_not_run_is_an_error_and_a_wrong_target_is_refused():
    assert "plain PyTorch" in opgap.check(nn.Linear(2, 2), (torch.ones(3),)).error.message
    with pytest.raises(opgap.ConfigError, match="xnnpack"):
        opgap.check(*cases.healthy(), target="xnpack-fp32")


@pytest.mark.system
def test_it_starts_no_server_and_leaves_no_file(tmp_path):
    script = (
        "import opgap, psutil, torch;"
        "opgap.testing.assert_matches(torch.nn.Linear(4, 4), torch.ones(1, 4));"
        "me = psutil.Process();"
        "ours = {it.pid for it in [me, *me.children(True)]};"
        "print(sum(it.pid in ours for it in psutil.net_connections()))"
    )
    places = {"TMPDIR": tmp_path, "PREFECT_API_URL": None}
    done = opgap_command("-c", script, command=sys.executable, cwd=tmp_path, **places)
    assert (done.stdout, [*tmp_path.glob("*opgap*")]) == ("0\n", []), done.stderr
