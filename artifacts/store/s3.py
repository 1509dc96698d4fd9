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
from typing import IO, Any

from pyarrow import fs

from opgap.artifacts.formats import StoreError
from opgap.artifacts.keys import stream_digest
from opgap.artifacts.store.leases import locked_by_lease
from opgap.artifacts.store.local import DamagedEntry, Store, Stored, StoredT
from opgap.artifacts.store.manifests import MANIFEST, Manifest, size_in
from opgap.configs.errors import ConfigError

_CHUNK_BYTES = 8 << 20
_ATTEMPTS = 6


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
        return self._copy(stored, name)

    def source(self, stored: Stored, name: str) -> Any:
        try:
            return self._open(self._place(stored.entry, name, self.manifest(stored.entry)))
        except FileNotFoundError:
            raise DamagedEntry(
                f"{self.uri(stored.entry)}/{name} is missing. Run the sweep again."
            ) from None

    def uri(self, relative: str) -> str:
        return f"{self.location}/{relative}"

    def find(self, entry: str, kind: type[StoredT]) -> StoredT | None:
        """Checks sizes only. The checksums are checked as the files are fetched."""
        manifest = self.manifest(entry)
        if manifest is None:
            return None
        sizes = {
            self._place(entry, name, manifest): size_in(known)
            for name, known in manifest.files.items()
            if name not in manifest.parts
        }
        found = self._sizes({*sizes, *manifest.blobs_of()})
        if None in found.values() or any(found[place] != size for place, size in sizes.items()):
            return None
        return kind.model_validate(manifest.result)

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="opgap-draft-") as folder:
            yield Path(folder)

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
        return locked_by_lease(self)

    @property
    def _files(self) -> Any:
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        return _connect(self.root.parts[0], endpoint, region, os.getpid())

    def _key(self, relative: str) -> str:
        return str(self.root / relative)

    def _list(self, relative: str, recursive: bool = False) -> list[Any]:
        selector = fs.FileSelector(self._key(relative), allow_not_found=True, recursive=recursive)
        return list(self._files.get_file_info(selector))

    def _sizes(self, relatives: set[str]) -> dict[str, int | None]:
        infos = self._files.get_file_info([*map(self._key, relatives)])
        return {relative: info.size for relative, info in zip(relatives, infos, strict=True)}

    def _publish(self, draft: Path, entry: str, manifest: Manifest) -> None:
        for file in draft.iterdir():
            self._put(file, self._place(entry, file.name, manifest))
        self.write(f"{entry}/{MANIFEST}", manifest.encode())

    def _has(self, blob: str, size: int) -> bool:
        """By its size only. Other damage is found as it is fetched, and it is removed then."""
        return self._sizes({blob})[blob] == size

    def _digest(self, blob: str) -> str:
        with self._open(blob) as file:
            return stream_digest(file)

    def _put(self, file: Path, relative: str) -> None:
        with (
            file.open("rb") as local,
            self._files.open_output_stream(self._key(relative), None) as remote,
        ):
            shutil.copyfileobj(local, remote, _CHUNK_BYTES)

    def _open(self, relative: str) -> IO[bytes]:
        return self._files.open_input_file(self._key(relative))  # type: ignore[no-any-return]

    def _place(self, entry: str, name: str, manifest: Manifest | None) -> str:
        """Two saves of one program differ in their bytes, and two runs may upload both at once."""
        if manifest and name.endswith(".pt2"):
            name = f"{manifest.files[name].replace(':', '-')}.{name}"
        return super()._place(entry, name, manifest)


@functools.cache
def _connect(bucket: str, endpoint: str | None, region: str | None, pid: int) -> Any:
    """For each process. On its parent's connection, a fork would read its parent's answers."""
    region = region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket))
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region,
        allow_delayed_open=True,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=_ATTEMPTS),
    )
