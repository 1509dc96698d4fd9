"""What opgap needs of NXP's lowering that has no public name."""

from operator import attrgetter
from typing import Any
from unittest.mock import patch

from executorch.backends.nxp import nxp_backend
from executorch.backends.nxp.quantizer import utils
from executorch.exir.backend.backend_details import PreprocessResult

# The partitioner logs nothing, so a converter's three checks are asked again.
checks_of = attrgetter(
    "_node_format_is_supported", "_is_supported_in_IR", "_is_supported_on_target"
)


def replace_integer_observers(prepared: Any) -> None:
    """NXP's own recipe does so after `prepare_pt2e`, from 1.5 on."""
    if replace := getattr(utils, "_replace_histogram_observers_for_integer_inputs", None):
        replace(prepared)


def without_compiler() -> Any:
    """Only NXP's SDK has it. Each delegate is left empty, and no .pte is made of such a program."""
    return patch.object(nxp_backend.NeutronBackend, "preprocess", lambda *_: PreprocessResult(b""))
