"""Models from timm, torchvision and Hugging Face, each with its own preprocessing."""

import importlib
import inspect
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from opgap.configs.errors import suggest
from opgap.configs.models import ModelConfig
from opgap.configs.sources import Source
from opgap.tasks.compat.pytorch import BatchNorm
from opgap.tasks.engine.inputs.text import TOKEN_TYPES, has_token_types, longest_line
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.loaded import LoadedModel

_NO_CODE = {"trust_remote_code": False}
_RANDOM_TEXT_LENGTH = 16
_DEFAULT_IMAGE_SIZE = 224
_FEWEST_WORDS = 3
_RANDOM_WEIGHTS = "The weights are random, so the figures say little about the trained model."


class NoTokenizer(ModelError, ValueError):
    pass


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModelError(
            f"This model needs the package '{error.name}'. In opgap's folder, run:"
            f" pip install '.[{extra}]'"
        ) from None


def load_timm(source: Source, model: ModelConfig) -> LoadedModel:
    timm = require("timm", extra="timm")
    name = source.location
    architecture = name.partition(".")[0]
    if ":" not in name and not timm.is_model(architecture):
        raise ModelError(f"timm has no model '{name}'. {suggest(architecture, timm.list_models())}")
    pretrained = model.pretrained is not False
    module = timm.create_model(name, pretrained=pretrained).eval()
    config = timm.data.resolve_model_data_config(module)
    example = torch.randn(1, *config["input_size"])
    return LoadedModel(
        module if pretrained else _with_fitted_batch_norms(module, example),
        (example,),
        example_is_random=True,
        prepare_image=timm.data.create_transform(**config),
        classes=_timm_classes(timm, module) if model.metrics else (),
        warnings=() if pretrained else (_RANDOM_WEIGHTS,),
    )


def _timm_classes(timm: Any, module: Any) -> list[list[str]]:
    if names := module.pretrained_cfg.get("label_names"):
        return [[name] for name in names]
    if not (subset := timm.data.infer_imagenet_subset(module)):
        return []
    info = timm.data.ImageNetInfo(subset)
    return [[info.label_name_to_description(it), it] for it in info.label_names()]


def load_torchvision(source: Source, model: ModelConfig) -> LoadedModel:
    models = require("torchvision.models", extra="torchvision")
    name = source.location.lower()
    if name not in models.list_models():
        raise ModelError(
            f"torchvision has no model '{name}'. {suggest(name, models.list_models())}"
        )
    weights = models.get_model_weights(name).DEFAULT
    transform = weights.transforms()
    try:
        example = torch.randn(1, *transform(_blank_picture()).shape)
    except (TypeError, AttributeError, ValueError):
        raise ModelError(
            f"torchvision's {name} takes no single picture. Use a file.py:function source."
        ) from None
    module = why_unjudged = None
    if model.pretrained is not False:
        try:
            module = models.get_model(name, weights=weights, progress=False).eval()
        except OSError as error:
            if model.pretrained:
                raise ModelError(f"Cannot download {weights.url}: {error}") from error
            why_unjudged = (
                "torchvision's weights could not be downloaded, so only random ones were checked."
                " To accept those, set 'pretrained: false'."
            )
    # Without weights of its own, a model with a backbone would still download that one's.
    options = inspect.signature(models.get_model_builder(name)).parameters
    bare = {"weights_backbone": None} if "weights_backbone" in options else {}
    return LoadedModel(
        module or _with_fitted_batch_norms(models.get_model(name, **bare), example),
        (example,),
        example_is_random=True,
        prepare_image=transform,
        warnings=(_RANDOM_WEIGHTS,) if module is None else (),
        why_unjudged=why_unjudged,
        classes=[[name] for name in weights.meta.get("categories", ())],
    )


def load_tokenizer(name: str) -> Any:
    transformers, file = require("transformers", extra="hf"), Path(name)
    if file.is_file() and file.suffix != ".json":
        raise NoTokenizer(f"opgap cannot read {file.name}. Give a tokenizer.json, or its folder.")
    if file.is_file() and not file.with_name("tokenizer_config.json").exists():
        return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
    folder = str(file.parent) if file.is_file() else name
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_NO_CODE)
    # Without its files, transformers makes one that has little more than its special tokens.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < _FEWEST_WORDS:
        raise NoTokenizer(
            f"{name} has no tokenizer files, so every word would become the unknown token. Save"
            " them with tokenizer.save_pretrained(), or set 'tokenizer'."
        )
    return tokenizer


def load_feature_extractor(name: str) -> Any:
    return require("transformers", extra="hf").AutoFeatureExtractor.from_pretrained(
        name, **_NO_CODE
    )


def load_pretrained(repository: str, model: ModelConfig, uses_cache: bool) -> tuple[Any, list[str]]:
    """With what the user should know of it."""
    transformers, warnings = require("transformers", extra="hf"), []
    config = transformers.AutoConfig.from_pretrained(repository, **_NO_CODE)
    config.use_cache = config.get_text_config(decoder=True).use_cache = uses_cache
    architecture = getattr(transformers, (config.architectures or [""])[0] or "AutoModel", None)
    architecture = architecture or transformers.AutoModel
    if model.pretrained is False:
        module = getattr(architecture, "from_config", architecture)(config).float()
        warnings.append(_RANDOM_WEIGHTS)
    else:
        module = architecture.from_pretrained(
            repository, config=config, dtype=torch.float32, **_NO_CODE
        )
    return module.eval(), warnings


def load_hf(source: Source, model: ModelConfig) -> LoadedModel:
    repository = source.location
    # A key-value cache is an object, which an exported program cannot return.
    module, warnings = load_pretrained(repository, model, uses_cache=False)
    config, main_input = module.config, module.main_input_name
    # DETR's decoder asks its own questions, so it runs whole.
    if config.is_encoder_decoder and _takes(module, "decoder_input_ids"):
        module = module.get_encoder()
        warnings.append("Only the encoder is swept. For the decoder too, give it 'generate'.")
    tokenizer = prepare_image = extractor = None
    if main_input == "input_ids":
        if model.tokenizer or model.inputs or model.calibration:
            tokenizer = _tokenizer_if_needed(model, repository)
        kwargs = _text_example(model, getattr(config, "text_config", config), tokenizer)
        if _takes(module, TOKEN_TYPES) and has_token_types(model, tokenizer):
            kwargs[TOKEN_TYPES] = torch.zeros_like(kwargs["input_ids"])
        others = [it for it in ("vision", "audio") if getattr(config, f"{it}_config", None)]
        if others == ["vision"] and not module.can_generate():
            pixels, prepare_image = _image_example(repository, config.vision_config, warnings)
            kwargs |= pixels
        elif others:
            warnings.append(
                f"Only its text model is checked, and not its {' or '.join(others)} part."
            )
    elif main_input == "pixel_values":
        kwargs, prepare_image = _image_example(repository, config, warnings)
    else:
        kwargs, extractor = _audio_example(repository, main_input)
        tokenizer = _tokenizer_if_needed(model, repository) if model.metrics else None
    alike = {it: "input_ids" for it in ("attention_mask", TOKEN_TYPES) if it in kwargs}
    named = [[name] for _, name in sorted((config.id2label or {}).items())]
    return LoadedModel(
        module.eval(),
        (),
        kwargs,
        example_is_random=True,
        prepare_image=prepare_image,
        tokenizer=tokenizer,
        warnings=tuple(warnings),
        shaped_like=alike,
        feature_extractor=extractor,
        # What transformers makes up for a model that names none.
        classes=() if ["LABEL_0"] in named else named,
    )


def _takes(module: Any, argument: str) -> bool:
    return argument in inspect.signature(module.forward).parameters


def _tokenizer_if_needed(model: ModelConfig, repository: str) -> Any:
    try:
        return load_tokenizer(model.tokenizer or repository)
    except (OSError, ValueError):
        if model.tokenizer:
            raise
        # Token ids from tensor files need none. Text asks for one when it is read.
        return None


def _text_example(model: ModelConfig, config: Any, tokenizer: Any) -> dict[str, torch.Tensor]:
    length = model.max_length
    if length is None and tokenizer is not None:
        most = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 10**6))
        length = min(longest_line(model, tokenizer), most)
    ids = torch.randint(0, config.vocab_size, (1, length or _RANDOM_TEXT_LENGTH))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _image_example(
    repository: str, config: Any, warnings: list[str]
) -> tuple[dict[str, torch.Tensor], Any]:
    try:
        processors = require("transformers", extra="hf").AutoImageProcessor
        processor = processors.from_pretrained(repository, **_NO_CODE)
    except OSError:
        warnings.append("It has no preprocessor_config.json, so its configuration gave the size.")
        size = getattr(config, "image_size", _DEFAULT_IMAGE_SIZE)
        shape = getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)
        return {"pixel_values": torch.randn(1, *shape)}, None

    def prepare_image(image: Any) -> Any:
        return processor(images=image, return_tensors="pt")["pixel_values"][0]

    return {"pixel_values": torch.randn(1, *prepare_image(_blank_picture()).shape)}, prepare_image


def _blank_picture() -> Image.Image:
    return Image.new("RGB", (_DEFAULT_IMAGE_SIZE,) * 2)


def _audio_example(repository: str, name: str) -> tuple[dict[str, torch.Tensor], Any]:
    if name not in ("input_features", "input_values"):
        raise ModelError(
            f"opgap cannot make an example of '{name}'. Use a file.py:function source."
        )
    extractor = load_feature_extractor(repository)
    noise = (torch.randn(extractor.sampling_rate) / 10).numpy()
    features = extractor(noise, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    return {name: features[name]}, extractor


def _with_fitted_batch_norms(module: torch.nn.Module, example: torch.Tensor) -> torch.nn.Module:
    """With their initial statistics, an untrained network's activations fade to zero."""
    module.eval()
    for part in module.modules():
        if isinstance(part, BatchNorm):
            part.momentum = 1.0
            part.train()
    with torch.no_grad():
        module(torch.randn(4, *example.shape[1:]))
    return module.eval()
