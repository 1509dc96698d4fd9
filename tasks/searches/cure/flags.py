"""The flags of well-known exporters that give every layer of a kind the same precision."""

from collections.abc import Mapping

from opgap.configs.backend_target import BackendTarget
from opgap.configs.models import ModelConfig
from opgap.configs.overrides import FLOAT, LAYER_WAYS

_FLAGS = {
    "optimum-cli": {
        "8da4w": "--qlinear 8da4w",
        "8da8w": "--qlinear 8da8w",
        "embedding_int8": "--qembedding 8w",
    },
    "export_llm": {
        "8da4w": "++quantization.qmode=8da4w ++quantization.group_size=32",
        "8da4w_g128": "++quantization.qmode=8da4w ++quantization.group_size=128",
        "embedding_int8": "++quantization.embedding_quantize=\\'8,0\\'",
    },
}


def flags_of(model: ModelConfig) -> Mapping[str, str]:
    """By the way that each gives."""
    return next((it for name, it in _FLAGS.items() if model.source.endswith(name)), {})


def flags_for(model: ModelConfig, target: BackendTarget) -> str:
    """Empty unless they say all that the target changes."""
    flags, uses = flags_of(model), [it for it in target.overrides if it.use != FLOAT]
    is_all = {*target.changes} == {"overrides"} and target.quantizes_only_layers
    if not (is_all and all(it.use in flags and it.ops == (LAYER_WAYS[it.use].op,) for it in uses)):
        return ""
    return " ".join(flags[it.use] for it in uses)
