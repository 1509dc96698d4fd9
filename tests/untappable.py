"""The real QNN backend, with a crash planted in every lowering that has taps."""

import os

from opgap.configs.targets import QnnTarget


class UntappableTarget(QnnTarget):
    adapter = "tests.untappable:adapter"

    # Keeps its programs apart from the real target's in a shared store.
    is_planted: bool = True


def adapter(target, purpose, is_dynamic):
    from opgap.tasks.backends.qnn.adapter import Qnn

    if purpose == "tapped":
        os.abort()
    return Qnn(target, purpose, is_dynamic)
