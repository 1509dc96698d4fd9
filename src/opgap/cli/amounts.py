"""Sizes and ages, as they are typed."""

import re

from opgap.configs.errors import ConfigError

_BYTES = {
    "b": 1,
    **{
        f"{prefix}{end}": 1000**power for power, prefix in enumerate("kmgt", 1) for end in ("", "b")
    },
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}


def max_bytes(text: str, example: str) -> int:
    return int(amount(text, _BYTES, "--max-size", example))


def amount(text: str, units: dict[str, int], option: str, example: str) -> float:
    parts = re.fullmatch(r"(\d{1,8}(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    if parts is None or (parts[2] not in units and float(parts[1])):
        raise ConfigError(
            f"{option}: cannot read '{text}'. Give a number and a unit, as in {example}."
        )
    return float(parts[1]) * units.get(parts[2], 0)
