"""What opgap needs of XNNPACK's lowering that has no public name."""

# It decides which batch norms the delegate takes by themselves.
from executorch.backends.xnnpack._passes.decompose_batch_norm import DecomposeBatchNorm
