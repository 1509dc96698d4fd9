"""The Arm cores that the emulator offers."""

from typing import Annotated, NamedTuple

from opgap.configs.schema import one_of


class Core(NamedTuple):
    title: str
    qemu: str
    """As qemu's -cpu takes it."""
    has_half: bool
    """It computes in fp16. An older core, like x86, only stores in it."""


CORES = {
    "cortex-a53": Core("Cortex-A53", "cortex-a53", has_half=False),
    "cortex-a76": Core("Cortex-A76", "cortex-a76", has_half=True),
    "cortex-a710": Core("Cortex-A710", "cortex-a710", has_half=True),
    # qemu has no model of such a core. These are the vector lengths of those in phones.
    "sme2": Core(
        "core with SME2",
        "max,sve-default-vector-length=16,sme-default-vector-length=64",
        has_half=True,
    ),
}
COMMON_CORE = "cortex-a76"
CoreName = Annotated[str, one_of(*CORES)]
