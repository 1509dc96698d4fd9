"""An entry's manifest: its result and its files, with checksums of both."""

import functools
import json
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from typing_extensions import Self

from opgap.artifacts.formats import FORMAT, MANIFEST_FORMAT, Record, require_known_format
from opgap.artifacts.keys import content_key
from opgap.artifacts.store.parts import Part

MANIFEST = "manifest.json"
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Manifest:
    format: int
    files: dict[str, str]
    """The checksum of each."""
    result: dict[str, Any]
    blobs: dict[str, str] = field(default_factory=dict)
    """By name, where the store has each file that entries may share."""
    parts: dict[str, list[Part]] = field(default_factory=dict)
    """By name, what each file consists of that is not stored in one piece."""

    @classmethod
    def of(cls, draft: Path, result: Record) -> Self:
        files = {file.name: checksum(file) for file in draft.iterdir()}
        return cls(FORMAT, files, {}).with_result(result)

    @classmethod
    # It is asked for once for each of a program's tensors.
    @functools.lru_cache(16)
    def parse(cls, content: bytes, what: str) -> Self | None:
        """None if it is damaged. One from a later release is not, and must not be thrown away."""
        try:
            fields = json.loads(content)
            require_known_format(fields["format"], what, MANIFEST_FORMAT)
            parts = dict(fields.get("parts", {})).items()
            manifest = cls(
                fields["format"],
                dict(fields["files"]),
                dict(fields["result"]),
                dict(fields.get("blobs", {})),
                {name: [Part(*it) for it in own] for name, own in parts},
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
        # A manifest may have no digest of its own.
        is_whole = fields.keys() <= {"format", "files", "result"} or (
            fields.get("digest") == manifest._digest()
        )
        return manifest if is_whole else None

    def with_result(self, result: Record) -> Self:
        return replace(self, result=json.loads(result.model_dump_json()))

    def sharing(self, blobs: dict[str, str], parts: dict[str, list[Part]]) -> Self:
        version = MANIFEST_FORMAT if blobs or parts else self.format
        return type(self)(version, self.files, self.result, blobs, parts)

    @property
    def own_files(self) -> dict[str, str]:
        """Those in the entry's own folder."""
        shared = {*self.blobs, *self.parts}
        return {name: it for name, it in self.files.items() if name not in shared}

    def blobs_of(self, *names: str) -> set[str]:
        """Those that these files need, or with no name all."""
        names = names or (*self.files,)
        whole = {self.blobs[name] for name in names if name in self.blobs}
        return whole | {part.blob for name in names for part in self.parts.get(name, ())}

    def encode(self) -> bytes:
        return json.dumps({**self._fields(), "digest": self._digest()}).encode()

    def _fields(self) -> dict[str, Any]:
        fields = asdict(self)
        return {name: it for name, it in fields.items() if it or name not in ("blobs", "parts")}

    def _digest(self) -> str:
        return content_key(*self._fields().values())


def checksum(path: Path) -> str:
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return f"{size}:{crc:08x}"


def size_in(known_checksum: str) -> int:
    return int(known_checksum.partition(":")[0])
