"""What opgap needs of Arm's lowering that has no public name."""

from typing import Any

from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.tosa.backend import TOSABackend

# Arm's partitioner drops such a partition, so the pieces that rules leave have to pass it too.
from executorch.backends.arm.tosa.partitioner import (
    _is_computation_free_partition as is_computation_free,
)

# One way to the quantizer and the partitioner of all three backends.
from executorch.backends.arm.util._factory import create_partitioner, create_quantizer


def with_pass_pipeline(spec: Any) -> Any:
    """A spec that a quantizer has used has this too, and the program keeps it."""
    spec.set_pass_pipeline_config(spec._get_pass_pipeline_config())
    return spec


def tosa_for_vela(program: Any, compile_specs: Any) -> bytes:
    """An Ethos-U delegate keeps only what Vela has made of it."""
    spec = TOSABackend.filter_tosa_compile_specs(EthosUCompileSpec._from_list(compile_specs))
    return bytes(TOSABackend._preprocess(program, spec).processed_bytes)
