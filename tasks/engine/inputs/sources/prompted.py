"""Gives prompts to the methods that a script has exported, as ExecuTorch's runners would."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opgap.configs.generation import Generate
from opgap.configs.models import ModelConfig
from opgap.configs.schema import as_list
from opgap.tasks.engine.inputs.sources import hubs
from opgap.tasks.engine.inputs.sources.conventions import Convention, convention_of
from opgap.tasks.engine.inputs.sources.generation import Greedy, read_prompts, require_positions
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.loaded import LoadedApp, LoadedModel


def with_prompts(
    methods: dict[str, LoadedModel],
    model: ModelConfig,
    settings: Generate,
    constants: Mapping[str, Any],
) -> LoadedApp:
    """`constants` are the program's constant methods, where exporters note special tokens."""
    convention, config = convention_of(methods, model), _config_of(methods)
    source = model.tokenizer or _saved_beside(config)
    tokenizer, warnings = hubs.load_tokenizer(source), list[str]()
    encoder = convention.encoder
    is_speech = bool(encoder and encoder.signature.example[0].is_floating_point())
    extractor = hubs.load_feature_extractor(source) if is_speech else None
    prompts = read_prompts(settings.prompts, model, tokenizer, extractor, warnings, True)
    if not is_speech:
        _require_known_tokens(prompts, convention)
    ends = constants.get("get_eos_ids", constants.get("get_eos_id", tokenizer.eos_token_id))
    start = constants.get("decoder_start_token_id", getattr(config, "decoder_start_token_id", None))
    if encoder and start is None:
        raise ModelError(
            "The program does not say which token its decoder starts with. Give it the constant"
            " method decoder_start_token_id."
        )
    if not convention.has_cache:
        settings = settings.model_copy(update={"prefill": "whole"})
    prefix = torch.tensor([[start]]) if encoder else None
    loops = [
        Greedy(
            prefix=given if prefix is None else prefix,
            processors=None,
            stops=[int(it) for it in as_list(ends) if it is not None],
            tokenizer=tokenizer,
            settings=settings,
            encoder_input=None if prefix is None else given,
        )
        for given in prompts.values()
    ]
    most = constants.get("get_max_context_len") or constants.get("get_max_seq_len")
    require_positions(
        loops, most if convention.has_cache else convention.lengths[-1], "the program takes"
    )
    methods = {
        name: replace(it, tokenizer=tokenizer, warnings=(*it.warnings, *warnings))
        for name, it in methods.items()
    }
    drives = [partial(convention.run, it) for it in loops]
    return LoadedApp(methods, drives, prompts=[*prompts], decoder=convention.decoder.name)


def _config_of(methods: Mapping[str, LoadedModel]) -> Any:
    """That of the transformers model which the script began with, if it did."""
    parts = (part for it in methods.values() if it.eager for part in it.eager.modules())
    configs = (getattr(part, "config", None) for part in parts)
    return next((it for it in configs if getattr(it, "name_or_path", None)), None)


def _saved_beside(config: Any) -> str:
    if config is None:
        raise ModelError("Prompts need the model's tokenizer. Name it with --tokenizer.")
    return str(config.name_or_path)


def _require_known_tokens(prompts: Mapping[Any, torch.Tensor], convention: Convention) -> None:
    highest = max(int(it.max()) for it in prompts.values())
    if highest >= convention.vocabulary and not convention.encoder:
        raise ModelError(
            f"The tokenizer gives token {highest}, but the model knows only"
            f" {convention.vocabulary} tokens. Give the model's own tokenizer with --tokenizer."
        )
