"""The file in which a cure keeps its changes to a model's weights."""

import math
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from opgap.configs.errors import SettingError

FORMAT = 1


def load_weights(module: torch.nn.Module, file: str | Path, method: str | None = None) -> Any:
    """Changes the float model in place. The result is for `quantize_layers` or `use_steps`."""
    methods = read_weights(file)
    if method is None and len(methods) > 1:
        raise SettingError(
            f"{Path(file).name} has weights for the methods {', '.join(methods)}. Give"
            " load_weights() the name of the one that you export, as its third argument."
        )
    changes, own = methods.get(method or next(iter(methods), ""), {}), module.state_dict()
    for name, size in changes.get("norms", {}).items():
        if name not in own or not math.isclose(norm_of(own[name]), size, rel_tol=1e-6):
            raise SettingError(
                f"{Path(file).name} was made for other weights than this model's '{name}'. Take"
                " it out, and run 'opgap fix' again."
            )
    change_weights(module, changes)
    # A tied table has two names, and export has kept only one of them.
    return {
        (twin, *way): steps
        for (name, *way), steps in changes.get("steps", {}).items()
        for twin, weight in own.items()
        if weight.data_ptr() == own[name].data_ptr()
    }


def use_steps(model: torch.nn.Module, steps: Any) -> None:
    """After torchao's quantize_(), which has rounded each weight to the nearest."""
    for name, layer in model.named_modules():
        weight: Any = getattr(layer, "weight", None)
        if hasattr(weight, "qdata"):
            op = "embedding" if isinstance(layer, torch.nn.Embedding) else "linear"
            way = op, int(str(weight.target_dtype)[-1]), weight.block_size[1]
            if own := steps.get((f"{name}.weight".removeprefix("."), *way)):
                weight.qdata.copy_(own[0])
                weight.scale.copy_(own[1])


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
