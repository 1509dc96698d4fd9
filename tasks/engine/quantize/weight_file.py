"""The file in which a cure keeps its changes to a model's weights."""

import math
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from opgap.configs.errors import SettingError
from opgap.configs.targets import FORWARD

FORMAT = 1


def load_weights(module: torch.nn.Module, file: str | Path, method: str = FORWARD) -> Any:
    """Changes `program.module()` in place. The result is for `quantize_layers`."""
    changes = read_weights(file).get(method, {})
    own = module.state_dict()
    for name, size in changes.get("norms", {}).items():
        if name not in own or not math.isclose(norm_of(own[name]), size, rel_tol=1e-6):
            raise SettingError(
                f"{Path(file).name} was made for other weights than this model's '{name}'. Take"
                " it out, and run 'opgap fix' again."
            )
    change_weights(module, changes)
    return changes.get("steps", {})


def read_weights(file: str | Path) -> Any:
    """By method."""
    try:
        content = torch.load(file, weights_only=True, mmap=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError):
        content = None
    if not (isinstance(content, dict) and content.get("format") == FORMAT):
        raise SettingError(f"{Path(file).name} is no file of weights from this 'opgap fix'.")
    return content["methods"]


def change_weights(module: torch.nn.Module, changes: Mapping[str, Any]) -> None:
    own, changed = module.state_dict(), dict[str, torch.Tensor]()
    for name, factors in changes.get("factors", ()):
        changed[name] = changed.get(name, own[name]) * factors
    module.load_state_dict({**changed, **changes.get("values", {})}, strict=False, assign=True)


def norm_of(tensor: torch.Tensor) -> float:
    """It tells one model's weights from another's."""
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))
