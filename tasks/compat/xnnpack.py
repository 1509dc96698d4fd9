"""What opgap needs of XNNPACK's lowering that has no public name."""

from executorch.backends.xnnpack import _passes
from torch.export import ExportedProgram
from torch.fx import Node


def takes_batch_norm_alone(node: Node, program: ExportedProgram) -> bool:
    """Before ExecuTorch 1.2, the delegate only fuses one into the layer before it."""
    decomposer = getattr(_passes, "DecomposeBatchNorm", None)
    return bool(decomposer and decomposer.can_decompose_batch_norm(node, program))
