"""Finds a Vulkan driver's manifest from its path or its name, and makes the loader use it."""

import ctypes
import os
from pathlib import Path

from opgap.configs.errors import Unavailable, suggest
from opgap.tasks.devices.gpu import LOADER

_FOLDERS = ("/etc", "/usr/local/share", "/usr/share", "~/.local/share")
_FILE_NAMES = {"lavapipe": "lvp", "llvmpipe": "lvp", "swiftshader": "vk_swiftshader"}


def is_path(driver: str) -> bool:
    return "/" in driver or driver.lower().endswith(".json")


def _name(manifest: Path) -> str:
    return manifest.stem.partition("_icd")[0]


def find_manifests(driver: str) -> str:
    """As the loader wants them. A name can have a manifest for each processor architecture."""
    if is_path(driver):
        if not Path(driver).is_file():
            raise Unavailable(f"The Vulkan driver {driver} does not exist on this machine.")
        return driver
    installed: dict[str, list[Path]] = {}
    for folder in _FOLDERS:
        for file in sorted(Path(folder, "vulkan/icd.d").expanduser().glob("*.json")):
            installed.setdefault(_name(file), []).append(file)
    # A conda environment's driver is in none of those folders. As for the loader, these come first.
    chosen: dict[str, list[Path]] = {}
    for file in map(Path, os.environ.get("VK_DRIVER_FILES", "").split(os.pathsep)):
        if file.is_file():
            chosen.setdefault(_name(file), []).append(file)
    installed |= chosen
    name = _FILE_NAMES.get(driver.lower(), driver.lower())
    if name not in installed:
        raise Unavailable(
            f"No Vulkan driver called '{driver}' is installed. {suggest(name, installed)}"
            " Debian's mesa-vulkan-drivers has lavapipe."
        )
    return os.pathsep.join(map(str, installed[name]))


def use_driver(manifests: str | None) -> None:
    """None leaves the choice to VK_DRIVER_FILES, or to the loader. A missing file does too."""
    chosen = manifests or os.environ.get("VK_DRIVER_FILES", "")
    if not Path(first := chosen.partition(os.pathsep)[0]).is_file():
        return
    # Older loaders know only the second name.
    os.environ.update(VK_DRIVER_FILES=chosen, VK_ICD_FILENAMES=chosen)
    # A conda environment has its own loader, which is on no search path.
    for prefix in Path(first).absolute().parents[3:4]:
        if (loader := prefix / "lib" / LOADER).is_file():
            ctypes.CDLL(str(loader))
