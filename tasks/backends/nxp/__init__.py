"""NXP's Neutron NPU."""

from opgap.tasks.backends.nxp.sdk import describe_target_without_sdk

# ExecuTorch's Neutron modules ask for the target as they are imported.
describe_target_without_sdk()
