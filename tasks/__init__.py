"""The six stages, and the backends, devices and worker processes that they use."""

import os

# Prefect starts its analytics as it is imported, so this cannot wait.
os.environ.setdefault("DO_NOT_TRACK", "1")
