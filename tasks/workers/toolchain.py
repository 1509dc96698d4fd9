"""An interpreter with its torch and ExecuTorch. It is known by its files, and imports neither."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from opgap.artifacts.keys import content_key
from opgap.artifacts.report.environments import EnvironmentReport
from opgap.tasks.workers import boot, survey
from opgap.tasks.workers.survey import LIBRARIES

# The one release whose metadata names no torch.
_UNNAMED_TORCH = {"1.5": "2.14"}
_CODE = (".py", ".so", ".dylib")


@dataclass(frozen=True)
class Toolchain:
    python: str
    python_version: str
    path: Sequence[str] = field(compare=False)
    """Where it finds its packages."""
    homes: Mapping[str, Sequence[str]] = field(default_factory=dict, compare=False)
    """The folders that each library is imported from."""
    added: tuple[str, str] = ("", "")
    """For one that opgap is not installed in, the folders to put before and after those."""

    @classmethod
    @functools.cache
    def own(cls) -> "Toolchain":
        return cls(sys.executable, *survey.facts())

    @property
    def is_own(self) -> bool:
        return not any(self.added)

    def report(self, name: str) -> EnvironmentReport:
        return EnvironmentReport(
            name=name,
            python=self.python_version,
            build=self.digest,
            problem=self.misfit,
            **self.versions,
        )

    def command_for(self, module: str) -> list[str]:
        return [self.python, boot.__file__, *self.added, module]

    def variables(self) -> dict[str, str]:
        """As if it had been activated, since ExecuTorch calls its tools by name."""
        folder = Path(self.python).parent
        path = os.pathsep.join([str(folder), os.environ.get("PATH", os.defpath)])
        return {} if self.is_own else {"PATH": path, "VIRTUAL_ENV": str(folder.parent)}

    def package(self, name: str) -> metadata.Distribution | None:
        return next(iter(metadata.distributions(name=name, path=[*self.path])), None)

    def version(self, name: str) -> str | None:
        return found.version if (found := self.package(name)) else None

    @functools.cached_property
    def versions(self) -> dict[str, str]:
        return {name: found for name in LIBRARIES if (found := self.version(name))}

    @functools.cached_property
    def digest(self) -> str:
        """A fork may have a release's number."""
        return content_key(self.versions, self.minor, [*map(self._build_of, LIBRARIES)])

    def _build_of(self, library: str) -> list[str]:
        package = self.package(library)
        record = package and package.read_text("RECORD")
        installed = package and record and os.path.realpath(str(package.locate_file(library)))
        # A source checkout has no list of its files, or is imported from elsewhere.
        checkouts = (it for it in self.homes.get(library, ()) if os.path.realpath(it) != installed)
        return [*_hashes_in(record or ""), *(it for home in checkouts for it in _stamps_in(home))]

    @property
    def minor(self) -> str:
        """Code that one interpreter has pickled loads only in another with the same."""
        return ".".join(self.python_version.split(".")[:2])

    @property
    def fitting_torch(self) -> str | None:
        """The release that its ExecuTorch was built for, which most name only as the least."""
        needs = map(Requirement, getattr(self.package("executorch"), "requires", None) or ())
        bounds = (bound for it in needs if it.name == "torch" for bound in it.specifier)
        least = (
            it.version.removesuffix(".*") for it in bounds if it.operator in (">=", "==", "~=")
        )
        unnamed = _UNNAMED_TORCH.get(_minor_of(self.versions.get("executorch", "0")))
        return next((_minor_of(it) for it in least), unnamed)

    @functools.cached_property
    def misfit(self) -> str | None:
        """Why its torch may not work with its ExecuTorch."""
        wanted, found = self.fitting_torch, self.versions.get("torch")
        if wanted is None or (found and _minor_of(found) == wanted):
            return None
        return (
            f"ExecuTorch {self.versions['executorch']} was built for torch {wanted}, and"
            f" {self.python} has {f'torch {found}' if found else 'none'}:"
            f" install 'torch=={wanted}.*' there."
        )


def _hashes_in(record: str) -> list[str]:
    """Of a package's own files. An installer adds others, which name the machine's folders."""
    lines = (it for it in record.splitlines() if "sha256=" in it)
    return sorted(it for it in lines if not (it.startswith("..") or ".dist-info/" in it))


def _stamps_in(home: str) -> Iterator[str]:
    """ExecuTorch's package is links into its checkout."""
    for folder, folders, files in os.walk(home, followlinks=True):
        folders[:] = sorted(it for it in folders if it.isidentifier())
        for file in sorted(Path(folder, it) for it in files if it.endswith(_CODE)):
            yield f"{file} {file.exists() and file.stat().st_mtime_ns}"


def _minor_of(version: str) -> str:
    return f"{Version(version).major}.{Version(version).minor}"
