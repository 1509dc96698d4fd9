"""The real QNN backend, with a crash planted in every lowering that has taps."""

import os

from opgap.tasks.backends.qnn.target import QnnTarget


class UntappableTarget(QnnTarget):
    adapter = "tests.tasks.backends.untappable:Untappable"

    # Keeps its programs apart from the real target's in a shared store.
    is_planted: bool = True


def __getattr__(name):
    """The adapter can only be imported once Qualcomm's libraries are loaded."""
    if name != "Untappable":
        raise AttributeError(name)
    from opgap.tasks.backends.qnn.adapter import Qnn

    class Untappable(Qnn):
        def lowering(self):
            return os.abort() if self.purpose == "tapped" else super().lowering()

    return Untappable
