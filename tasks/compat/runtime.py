"""What opgap needs of ExecuTorch's runtime that has no public name."""

# A forked worker has none of its parent's threads, and a timing needs one for each core.
from executorch.extension.pybindings.portable_lib import (
    _unsafe_reset_threadpool as reset_threadpool,
)
