"""The store: folders of files that are named by content, and appear whole or not at all."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar, TypeVar

from filelock import FileLock
from typing_extensions import Self

from opgap.artifacts.files import LEAST_SHARED_BYTES, TENSOR, TENSOR_BLOB
from opgap.artifacts.formats import Record, StoreError
from opgap.artifacts.keys import remembered_digest
from opgap.artifacts.store.manifests import MANIFEST, Manifest, checksum, size_in
from opgap.artifacts.store.parts import Part, compress, read_part, split_like

DRAFTS, BLOBS = "drafts", "blobs"


class DamagedEntry(StoreError):
    """An entry's files do not match its manifest."""


class Stored(Record):
    """A reference to an entry, with the few facts that later stages need without opening it."""

    entry: str
    """KIND/KEY, which is also its folder in the store."""

    def renamed(self, entry: str) -> Self:
        return self.model_copy(update={"entry": entry})


StoredT = TypeVar("StoredT", bound=Stored)


@dataclass(frozen=True)
class Store:
    root: Path

    draft_list: ClassVar[Path | None] = None
    """Where a process that may be killed notes its drafts, for another to remove."""

    @property
    def location(self) -> str:
        return str(self.root)

    def prepare(self) -> None:
        """Creates the store, and fails now if it cannot be written."""
        try:
            is_new = not self.root.exists()
            with self.draft():
                pass
            if is_new:
                self.write(".gitignore", b"*\n")
        except OSError as error:
            raise StoreError(
                f"Cannot write to the store {self.location}: {error.strerror}."
                " Choose another folder with --store."
            ) from None

    def path(self, stored: Stored, name: str) -> Path:
        """One of an entry's files, on this machine."""
        own = self.root / stored.entry / name
        if own.exists() or not (manifest := self.manifest(stored.entry)):
            return own
        if name in manifest.parts:
            return self._copy(stored, name)
        return self.root / self._place(stored.entry, name, manifest)

    def source(self, stored: Stored, name: str) -> Any:
        """What pyarrow can read part of the file from: a path, or an open file."""
        return self.path(stored, name)

    def file_uri(self, stored: Stored, name: str) -> str:
        """Where users find one of an entry's files."""
        return self.uri(self._place(stored.entry, name, self.manifest(stored.entry)))

    def read_file(self, stored: Stored, name: str) -> bytes | None:
        """One of an entry's files, which is no program. None if it is missing."""
        return self.read(self._place(stored.entry, name, self.manifest(stored.entry)))

    def manifest(self, entry: str) -> Manifest | None:
        """None if it is missing or damaged."""
        with contextlib.suppress(IsADirectoryError):
            return Manifest.parse(self.read(f"{entry}/{MANIFEST}") or b"", self.uri(entry))
        return None

    def uri(self, relative: str) -> str:
        """Where users find a file of the store."""
        return str(self.root / relative)

    def find(self, entry: str, kind: type[StoredT]) -> StoredT | None:
        """The entry if it is there and intact. A damaged one is removed, to be built again."""
        folder = self.root / entry
        if not folder.exists():
            return None
        # Any other OSError may pass, and is no reason to throw the entry away.
        with contextlib.suppress(
            FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError
        ):
            manifest = self.manifest(entry)
            if (
                manifest
                and all(checksum(folder / name) == it for name, it in manifest.own_files.items())
                and all(map(self._is_intact, manifest.blobs_of()))
            ):
                return kind.model_validate(manifest.result)
        self.remove(entry)
        return None

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """A folder to fill and then `commit`. What is not committed is removed."""
        folder = self.root / DRAFTS / uuid.uuid4().hex
        if self.draft_list:
            with self.draft_list.open("a", encoding="utf-8") as noted:
                noted.write(f"{folder}\n")
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def commit(self, draft: Path, stored: StoredT, like: Stored | None = None) -> StoredT:
        """A file that the entry `like` has too is stored as what differs from it."""
        if self.find(stored.entry, type(stored)) is not None:
            return stored
        manifest, base = Manifest.of(draft, stored), self.manifest(like.entry) if like else None
        blobs, parts = dict[str, str](), dict[str, list[Part]]()
        for name, known in manifest.files.items():
            if size_in(known) < LEAST_SHARED_BYTES:
                continue
            # Its graph is text, which shrinks to less than a tenth.
            if name.endswith(".pt2"):
                parts[name] = compress(draft / name, self._keep)
            elif base and name in base.blobs:
                with self._open(base.blobs[name]) as other:
                    parts[name] = split_like(draft / name, other, base.blobs[name], self._keep)
            else:
                blobs[name] = self._keep(draft / name)
            (draft / name).unlink(missing_ok=True)
        self._publish(draft, stored.entry, manifest.sharing(blobs, parts))
        return stored

    def copy(self, stored: StoredT, entry: str) -> StoredT:
        """Stores it under that name too. Both share their blobs."""
        renamed, manifest = stored.renamed(entry), self.manifest(stored.entry)
        if manifest and not self.find(entry, Stored):
            with self.draft() as draft:
                for name in manifest.own_files:
                    with self._open(self._place(stored.entry, name, manifest)) as file:
                        (draft / name).write_bytes(file.read())
                self._publish(draft, entry, manifest.with_result(renamed))
        return renamed

    def remove(self, relative: str) -> None:
        """Removes a folder in one step, so that no reader sees half of it."""
        # Not through a draft: a full disk has no room for a new folder.
        removed = self.root / DRAFTS / uuid.uuid4().hex
        removed.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            (self.root / relative).rename(removed)
        shutil.rmtree(removed, ignore_errors=True)
        # In place of the folder, there may have been a file.
        with contextlib.suppress(OSError):
            removed.unlink()

    def read(self, relative: str) -> bytes | None:
        try:
            return (self.root / relative).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, relative: str, content: bytes) -> None:
        """Writes or replaces one small file, atomically."""
        destination = self.root / relative
        destination.parent.mkdir(parents=True, exist_ok=True)
        with self.draft() as folder:
            with (folder / "file").open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            (folder / "file").replace(destination)

    def names(self, relative: str) -> list[str]:
        """What a folder of the store holds, in order."""
        folder = self.root / relative
        return sorted(child.name for child in folder.iterdir()) if folder.is_dir() else []

    def file_sizes(self) -> dict[str, int]:
        """Every file of the store, by its relative path."""
        sizes = {}
        for folder, _, names in os.walk(self.root):
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    sizes[path.relative_to(self.root).as_posix()] = path.lstat().st_size
        return sizes

    def locked(self) -> contextlib.AbstractContextManager[object]:
        """Keeps a run from starting while entries are pruned."""
        return FileLock(self.root / "lock")

    def _publish(self, draft: Path, entry: str, manifest: Manifest) -> None:
        (draft / MANIFEST).write_bytes(manifest.encode())
        folder = self.root / entry
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.rename(folder)
        except OSError:
            # Another run may have just stored the same content.
            if not (folder / MANIFEST).exists():
                raise

    def _keep(self, file: Path) -> str:
        # Each program numbers its tensors anew.
        name = TENSOR_BLOB if file.suffix == TENSOR else file.name
        # It may be a link to a blob, which is then read only once.
        file = file.resolve()
        blob = f"{BLOBS}/{remembered_digest(file)}/{name}"
        if not self._has(blob, file.stat().st_size):
            self._put(file, blob)
        return blob

    def _has(self, blob: str, size: int) -> bool:
        return self._is_intact(blob)

    def _is_intact(self, blob: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self._digest(blob) == blob.split("/")[1]
        return False

    def _digest(self, blob: str) -> str:
        return remembered_digest(self.root / blob)

    def _put(self, file: Path, relative: str) -> None:
        (self.root / relative).parent.mkdir(parents=True, exist_ok=True)
        file.replace(self.root / relative)

    def _open(self, relative: str) -> IO[bytes]:
        return (self.root / relative).open("rb")

    def _place(self, entry: str, name: str, manifest: Manifest | None) -> str:
        """Of a file that is stored in one piece."""
        return (manifest and manifest.blobs.get(name)) or f"{entry}/{name}"

    def _copy(self, stored: Stored, name: str) -> Path:
        """A checked copy in the temporary folder, which a worker loses when its job ends."""
        copy = Path(tempfile.gettempdir(), "opgap-copies", stored.entry, name)
        if copy.exists():
            return copy
        if (manifest := self.manifest(stored.entry)) and name in manifest.files:
            copy.parent.mkdir(parents=True, exist_ok=True)
            unchecked = copy.with_name(uuid.uuid4().hex)
            if self._fetch(stored.entry, name, manifest, unchecked):
                return unchecked.rename(copy)
        self.remove(stored.entry)
        raise DamagedEntry(f"{self.uri(stored.entry)} was damaged. 'opgap rerun' builds it again.")

    def _fetch(self, entry: str, name: str, manifest: Manifest, copy: Path) -> bool:
        """Whether the file was intact."""
        whole = Part(self._place(entry, name, manifest), 0, size_in(manifest.files[name]))
        try:
            with copy.open("wb") as file:
                for part in manifest.parts.get(name, [whole]):
                    with self._open(part.blob) as blob:
                        file.writelines(read_part(blob, part))
        except OSError as error:
            # A damaged part does not decompress.
            if not (self._remove_damaged(manifest, name) or isinstance(error, FileNotFoundError)):
                raise
            return False
        is_intact = checksum(copy) == manifest.files[name]
        if not is_intact:
            self._remove_damaged(manifest, name)
        return is_intact

    def _remove_damaged(self, manifest: Manifest, name: str) -> list[str]:
        damaged = [blob for blob in manifest.blobs_of(name) if not self._is_intact(blob)]
        for blob in damaged:
            self.remove(folder_of(blob))
        return damaged


def folder_of(blob: str) -> str:
    return blob.rpartition("/")[0]
