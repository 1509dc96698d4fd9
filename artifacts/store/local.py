"""The store: folders of files that are named by content, and appear whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from filelock import FileLock

from opgap.artifacts.formats import Record, StoreError
from opgap.artifacts.store.manifests import MANIFEST, Manifest, checksum

DRAFTS = "drafts"


class Stored(Record):
    """A reference to an entry, with the few facts that later stages need without opening it."""

    entry: str
    """KIND/KEY, which is also its folder in the store."""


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
        return self.root / stored.entry / name

    def source(self, stored: Stored, name: str) -> Any:
        """What pyarrow can read part of the file from: a path, or an open file."""
        return self.path(stored, name)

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
            manifest = Manifest.parse((folder / MANIFEST).read_bytes())
            if manifest and all(
                checksum(folder / name) == it for name, it in manifest.files.items()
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

    def commit(self, draft: Path, stored: StoredT) -> StoredT:
        if self.find(stored.entry, type(stored)) is not None:
            return stored
        (draft / MANIFEST).write_bytes(Manifest.of(draft, stored).encode())
        folder = self.root / stored.entry
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.rename(folder)
        except OSError:
            # Another run may have just stored the same content.
            if not (folder / MANIFEST).exists():
                raise
        return stored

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
