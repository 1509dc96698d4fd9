"""What opgap needs of Arm's lowering that has no public name."""

from typing import Any

from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.tosa import partitioner
from executorch.backends.arm.tosa.backend import TOSABackend

# One way to the quantizer and the partitioner of all three backends.
from executorch.backends.arm.util._factory import create_partitioner, create_quantizer

# From 1.6 on Arm's partitioner drops such a partition, and so must the pieces that rules leave.
is_computation_free = getattr(partitioner, "_is_computation_free_partition", lambda nodes: False)


def with_pass_pipeline(spec: Any) -> Any:
    """A spec that a quantizer has used has this too, and the program keeps it."""
    # It was public before 1.3.
    config = getattr(spec, "_get_pass_pipeline_config", None) or spec.get_pass_pipeline_config
    spec.set_pass_pipeline_config(config())
    return spec


def tosa_for_vela(program: Any, compile_specs: Any) -> bytes:
    """An Ethos-U delegate keeps only what Vela has made of it."""
    spec = TOSABackend.filter_tosa_compile_specs(EthosUCompileSpec._from_list(compile_specs))
    return bytes(TOSABackend._preprocess(program, spec).processed_bytes)
