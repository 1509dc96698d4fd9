"""Errors whose message is written for the user, and is shown without a traceback."""

import difflib
from collections.abc import Iterable

_MOST_CHOICES_LISTED = 12

NOT_ON_WINDOWS = "opgap does not run on Windows itself. Install it in WSL: wsl --install"
USE_A_DEVICE = "Run it on a target with a 'device', which takes a script's .pte as its 'program'."


class OpgapError(Exception):
    """Base of every error that opgap raises on purpose."""

    is_explained = True
    """If not, the end of what the job printed is shown with it."""


class ConfigError(OpgapError):
    """The sweep file or the arguments are wrong. Nothing has run."""


class NotFoundError(OpgapError):
    """The store has no such run, cell or tensor."""


class SettingError(OpgapError):
    """Something that a target names, such as a rule or a device, does not work."""


class Unavailable(OpgapError):
    """This machine lacks what a cell needs. The message says how to get it."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that leads from a mistyped word to what is allowed."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if close:
        return f"Did you mean '{by_lower_case[close[0]]}'?"
    if not by_lower_case:
        return "There are none to choose from."
    listed = list(by_lower_case.values())
    more = ", ..." if len(listed) > _MOST_CHOICES_LISTED else ""
    return f"Choose from: {', '.join(listed[:_MOST_CHOICES_LISTED])}{more}."
