"""A store in an S3 bucket, for machines that share no folder."""

import contextlib
import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow import fs

from opgap.artifacts.formats import StoreError
from opgap.artifacts.store.local import Store, Stored, StoredT
from opgap.artifacts.store.manifests import MANIFEST, Manifest, checksum
from opgap.configs.errors import ConfigError

_CHUNK_BYTES = 8 << 20
_ATTEMPTS = 6


class DamagedEntry(StoreError):
    """An entry's files do not match its manifest."""


@dataclass(frozen=True)
class S3Store(Store):
    """`root` is BUCKET/PREFIX. An entry exists once its manifest does, which is written last."""

    @classmethod
    def at_uri(cls, uri: str) -> "S3Store":
        inside = uri[len("s3://") :].strip("/")
        if not inside or "?" in inside or "@" in inside.partition("/")[0]:
            raise ConfigError(
                "Write an S3 store as s3://BUCKET/PREFIX. The endpoint and credentials come from"
                " AWS_ENDPOINT_URL and AWS's other usual settings."
            )
        return cls(Path(inside))

    @property
    def location(self) -> str:
        return f"s3://{self.root}"

    def prepare(self) -> None:
        probe = f"drafts/{uuid.uuid4().hex}"
        try:
            self.write(probe, b"")
            self._files.delete_file(self._key(probe))
        except OSError as error:
            raise StoreError(
                f"Cannot write to the store {self.location}: {error}\nCheck that the bucket exists,"
                " and AWS_ENDPOINT_URL and the credentials."
            ) from None

    def path(self, stored: Stored, name: str) -> Path:
        """A checked copy in the temporary folder, which a worker loses when its job ends."""
        copy = Path(tempfile.gettempdir(), "opgap-downloads", stored.entry, name)
        if copy.exists():
            return copy
        manifest = self._manifest(stored.entry)
        known = manifest.files.get(name) if manifest else None
        with self.draft() as draft, contextlib.suppress(FileNotFoundError):
            key = self._key(f"{stored.entry}/{_object_name(name, known or '')}")
            with (
                self._files.open_input_stream(key, None) as remote,
                (draft / name).open("wb") as local,
            ):
                shutil.copyfileobj(remote, local, _CHUNK_BYTES)
            if checksum(draft / name) == known:
                copy.parent.mkdir(parents=True, exist_ok=True)
                return (draft / name).rename(copy)
        self.remove(stored.entry)
        raise DamagedEntry(f"{self.uri(stored.entry)} was damaged. 'opgap rerun' builds it again.")

    def source(self, stored: Stored, name: str) -> Any:
        try:
            return self._files.open_input_file(self._key(f"{stored.entry}/{name}"))
        except FileNotFoundError:
            raise DamagedEntry(
                f"{self.uri(stored.entry)}/{name} is missing. Run the sweep again."
            ) from None

    def uri(self, relative: str) -> str:
        return f"{self.location}/{relative}"

    def find(self, entry: str, kind: type[StoredT]) -> StoredT | None:
        """Checks sizes only. The checksums are checked as the files are fetched."""
        manifest = self._manifest(entry)
        if manifest is None:
            return None
        sizes = {info.base_name: str(info.size) for info in self._list(entry)}
        files = manifest.files.items()
        if all(
            sizes.get(_object_name(name, known)) == known.split(":")[0] for name, known in files
        ):
            return kind.model_validate(manifest.result)
        return None

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="opgap-draft-") as folder:
            yield Path(folder)

    def commit(self, draft: Path, stored: StoredT) -> StoredT:
        if self.find(stored.entry, type(stored)) is None:
            manifest = Manifest.of(draft, stored)
            for name, known in manifest.files.items():
                key = self._key(f"{stored.entry}/{_object_name(name, known)}")
                with (
                    (draft / name).open("rb") as local,
                    self._files.open_output_stream(key, None) as remote,
                ):
                    shutil.copyfileobj(local, remote, _CHUNK_BYTES)
            self.write(f"{stored.entry}/{MANIFEST}", manifest.encode())
        return stored

    def remove(self, relative: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.delete_file(self._key(f"{relative}/{MANIFEST}"))
        with contextlib.suppress(FileNotFoundError):
            self._files.delete_dir(self._key(relative))

    def read(self, relative: str) -> bytes | None:
        try:
            with self._files.open_input_stream(self._key(relative), None) as remote:
                return bytes(remote.read())
        except FileNotFoundError:
            return None

    def write(self, relative: str, content: bytes) -> None:
        with self._files.open_output_stream(self._key(relative), None) as remote:
            remote.write(content)

    def names(self, relative: str) -> list[str]:
        return sorted(info.base_name for info in self._list(relative))

    def file_sizes(self) -> dict[str, int]:
        return {
            info.path.removeprefix(f"{self.root}/"): info.size
            for info in self._list("", recursive=True)
            if info.is_file
        }

    def locked(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    @property
    def _files(self) -> Any:
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        return _connect(self.root.parts[0], endpoint, region)

    def _key(self, relative: str) -> str:
        return str(self.root / relative)

    def _list(self, relative: str, recursive: bool = False) -> list[Any]:
        selector = fs.FileSelector(self._key(relative), allow_not_found=True, recursive=recursive)
        return list(self._files.get_file_info(selector))

    def _manifest(self, entry: str) -> Manifest | None:
        return Manifest.parse(self.read(f"{entry}/{MANIFEST}") or b"")


@functools.cache
def _connect(bucket: str, endpoint: str | None, region: str | None) -> Any:
    region = region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket))
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region,
        allow_delayed_open=True,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=_ATTEMPTS),
    )


def _object_name(name: str, known_checksum: str) -> str:
    """Two saves of one program differ in their bytes, and two runs may upload both at once."""
    return f"{known_checksum.replace(':', '-')}.{name}" if name.endswith(".pt2") else name
