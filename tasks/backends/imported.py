"""Whichever backend a user's ETDump came from. Nothing is lowered or run for it."""

from opgap.tasks.backends.base import Backend


class Imported(Backend):
    title = "The delegate"

    def how_to_exclude(self, model: str, handle: int) -> str:
        return "keep it on the CPU with opgap.partitioning"
