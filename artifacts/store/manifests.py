"""An entry's manifest: its result and its files, with checksums of both."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from opgap.artifacts.formats import FORMAT, Record
from opgap.artifacts.keys import content_key

MANIFEST = "manifest.json"
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Manifest:
    format: int
    files: dict[str, str]
    """The checksum of each."""
    result: dict[str, Any]

    @classmethod
    def of(cls, draft: Path, result: Record) -> Self:
        files = {file.name: checksum(file) for file in draft.iterdir()}
        return cls(FORMAT, files, json.loads(result.model_dump_json()))

    @classmethod
    def parse(cls, content: bytes) -> Self | None:
        """None if it is damaged."""
        try:
            fields = json.loads(content)
            manifest = cls(fields["format"], dict(fields["files"]), dict(fields["result"]))
        except (ValueError, KeyError, TypeError):
            return None
        # A manifest may have no digest of its own.
        is_whole = fields.keys() <= {"format", "files", "result"} or (
            fields.get("digest") == manifest._digest()
        )
        return manifest if is_whole else None

    def encode(self) -> bytes:
        return json.dumps({**asdict(self), "digest": self._digest()}, indent=1).encode()

    def _digest(self) -> str:
        return content_key(self.format, self.files, self.result)


def checksum(path: Path) -> str:
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return f"{size}:{crc:08x}"
