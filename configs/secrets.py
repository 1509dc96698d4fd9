"""Keeps what may be a token out of everything that is stored or shown."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_state_path
from pydantic import SecretStr

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

STARS = str(SecretStr("hidden"))
_SHORTEST_SECRET = 6
_OPTION = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]", re.ASCII)
_ASSIGNMENT = re.compile(r"([-+]{0,2}[A-Za-z_][\w.-]*=)([^=].*)", re.ASCII | re.DOTALL)
_NAMES_A_SECRET = re.compile(r"(token|key|secret|pass(word|wd|phrase)?|pwd|pin|auth)=?$", re.I)
_GLUED_OPTION, _SEPARATORS = re.compile(r"^-[A-Za-z]"), re.compile(r"""[\s"':;,@?&=(){}[\]]+""")
# Exporters take them as arguments, and every log and message is full of them.
_PUBLIC_WORDS = ("export", "executorch", "xnnpack", "portable", "vulkan", "coreml", "openvino")
_ENCRYPTED = "opgap-encrypted:"


def may_be_secret(value: str) -> bool:
    is_public = value in _PUBLIC_WORDS or value.startswith(("/", "~/", "./", "../"))
    return len(value) >= _SHORTEST_SECRET and not is_public


def secrets_in(arguments: Sequence[str]) -> list[str]:
    """Also their pieces, since a script may take one apart and print that."""
    whole = [secret for _, secret in _split(arguments) if secret]
    pieces = (it for secret in whole for it in _SEPARATORS.split(_GLUED_OPTION.sub("", secret)))
    return [*whole, *filter(may_be_secret, pieces)]


def with_stars(arguments: Sequence[str]) -> list[str]:
    """The names of options stay, as do paths and short words."""
    return [shown + STARS * bool(secret) for shown, secret in _split(arguments)]


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted({*secrets} - {STARS}, key=len, reverse=True):
        # An operator such as aten.linear.default stays readable, and a word stays whole.
        start, end = (r"\b" * it.isalnum() for it in (secret[0], secret[-1]))
        whole = re.escape(secret)
        whole = rf"{start}{whole}{end}" if len(secret) < _SHORTEST_SECRET else whole
        text = re.sub(rf"(?<!\.){whole}|{whole}(?!\.\w)", STARS, text)
    return text


def encrypted(arguments: Sequence[str]) -> list[str]:
    """For a rerun, where no file has them. Only this user on this machine can read them again."""
    return [
        _ENCRYPTED + _cipher().encrypt(os.fsencode(it)).decode()
        if secret and not it.startswith(_ENCRYPTED)
        else it
        for it, (_, secret) in zip(arguments, _split(arguments), strict=True)
    ]


def decrypted(arguments: Sequence[str]) -> list[str]:
    """With stars for those that another key has encrypted."""
    return [_decrypted(it) if it.startswith(_ENCRYPTED) else it for it in arguments]


def _decrypted(argument: str) -> str:
    from cryptography.fernet import InvalidToken

    try:
        return os.fsdecode(_cipher().decrypt(argument.removeprefix(_ENCRYPTED)))
    except InvalidToken:
        return STARS


def _split(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Of each, the start that may be shown, and the rest."""
    for before, argument in zip(("", *arguments), arguments, strict=False):
        is_named = bool(_OPTION.fullmatch(before) and _NAMES_A_SECRET.search(before))
        if _OPTION.fullmatch(argument):
            yield argument, ""
            continue
        is_value = _OPTION.fullmatch(before) and not argument.startswith("-")
        assigned = None if is_value else _ASSIGNMENT.fullmatch(argument)
        name, value = assigned.groups() if assigned else ("", argument)
        is_secret = is_named or _NAMES_A_SECRET.search(name) or may_be_secret(value)
        yield (name, value) if is_secret else (argument, "")


def key_file() -> Path:
    return user_state_path("opgap") / "key"


@functools.cache
def _cipher() -> "Fernet":
    from cryptography.fernet import Fernet

    file, key = key_file(), Fernet.generate_key()
    # Where it cannot be kept, this process can still run the script, and no later one can.
    with contextlib.suppress(OSError, ValueError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.NamedTemporaryFile(dir=file.parent) as new,
            contextlib.suppress(FileExistsError),
        ):
            Path(new.name).write_bytes(key)
            # It appears whole, and of two first runs only one makes it.
            file.hardlink_to(new.name)
        return Fernet(file.read_bytes())
    return Fernet(key)
