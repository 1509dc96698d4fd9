"""A Hugging Face model that generates: its methods, and a greedy loop for each prompt."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from opgap.artifacts.facts import TOKENS
from opgap.configs.dims import Bounds, Shape
from opgap.configs.generation import Generate
from opgap.configs.models import AUDIO_SUFFIXES, TEXT_SUFFIXES, ModelConfig
from opgap.configs.schema import as_list
from opgap.configs.sources import Source
from opgap.configs.targets import FORWARD
from opgap.tasks.compat import patches
from opgap.tasks.engine.inputs.audio import read_wave
from opgap.tasks.engine.inputs.files import list_items
from opgap.tasks.engine.inputs.sources import hubs
from opgap.tasks.engine.inputs.text import unknown_words
from opgap.tasks.engine.model.errors import InputError, ModelError
from opgap.tasks.engine.model.items import Item
from opgap.tasks.engine.model.loaded import LoadedApp, LoadedModel
from opgap.tasks.graphs.tensors import last_position

ENCODER, DECODER = "encoder", "decoder"
# Some chat templates print the date, which would make other prompts of every night's.
_STOPPED_CLOCK = SimpleNamespace(now=lambda: datetime(2025, 1, 1))


@dataclass(frozen=True)
class Generated:
    tokens: list[int]
    text: str


@dataclass(frozen=True)
class Greedy:
    """What transformers' generate does without sampling, on a program's methods."""

    prefix: torch.Tensor
    processors: Any
    """Such as a repetition penalty, or the tokens that a speech model suppresses."""
    stops: Collection[int]
    tokenizer: Any
    settings: Generate
    encoder_input: torch.Tensor | None

    def __call__(self, methods: Mapping[str, Callable[..., Any]]) -> Generated:
        decode, given = methods.get(DECODER) or methods[FORWARD], self.encoder_input
        context = () if given is None else (methods[ENCODER](given),)
        ids, done, tokens = self.prefix, 0, list[int]()
        while len(tokens) < self.settings.tokens and not (tokens and tokens[-1] in self.stops):
            end = done + 1 if self.settings.prefill == "by_token" else ids.shape[1]
            logits, done = decode(ids[:, done:end], torch.arange(done, end), *context), end
            if done == ids.shape[1]:
                scores = last_position(logits).float()
                scores = self.processors(ids, scores) if self.processors else scores
                token = scores.argmax(-1, keepdim=True)
                ids = torch.cat([ids, token], 1)
                tokens.append(int(token))
        return Generated(tokens, self.tokenizer.decode(tokens, skip_special_tokens=True))


def load_generator(source: Source, model: ModelConfig, settings: Generate) -> LoadedApp:
    module, warnings = hubs.load_pretrained(source.location, model, uses_cache=True)
    from opgap.tasks.engine.inputs.sources import cached

    if not module.can_generate() or module.get_output_embeddings() is None:
        raise ModelError(
            f"{type(module).__name__} has no decoder that predicts tokens. Leave out 'generate', or"
            " return an opgap.Model with your own loop as its drive."
        )
    tokenizer = hubs.load_tokenizer(model.tokenizer or source.location)

    if not (settings.prefill or module.config.is_encoder_decoder) and cached.is_recurrent(module):
        # Its code for several tokens loops over chunks of them, which export would unroll.
        settings = settings.model_copy(update={"prefill": "by_token"})
    is_speech = module.main_input_name != "input_ids"
    extractor = hubs.load_feature_extractor(source.location) if is_speech else None

    def drives(paths: Sequence[Path], is_test: bool) -> dict[Item, Greedy]:
        prompts = read_prompts(paths, model, tokenizer, extractor, warnings, is_test)
        return {item: _greedy(module, it, tokenizer, settings) for item, it in prompts.items()}

    tests, calibration = (
        drives(settings.prompts, True),
        [*drives(model.calibration, False).values()],
    )
    methods = _methods(module, [*tests.values(), *calibration], settings, tuple(warnings))
    methods = {name: replace(it, tokenizer=tokenizer) for name, it in methods.items()}
    return LoadedApp(methods, [*tests.values()], calibration, [*tests], [*methods][-1])


def read_prompts(
    paths: Sequence[Path],
    model: ModelConfig,
    tokenizer: Any,
    extractor: Any,
    warnings: list[str],
    is_test: bool,
) -> dict[Item, torch.Tensor]:
    """They are recordings for a model with a feature extractor."""
    listed = list_items(paths, model.columns, warnings, is_test and model.uses_labels)
    items = [*itertools.islice(listed, model.max_samples)]
    suffixes = AUDIO_SUFFIXES if extractor else TEXT_SUFFIXES
    fitting = (it.file.suffix.lower() in suffixes if extractor else it.texts for it in items)
    if other := next((it.file for it, fits in zip(items, fitting, strict=True) if not fits), None):
        kind = "recordings" if extractor else "text, one on each line"
        raise InputError(
            f"{other.name}: this model's prompts are {kind}. Give {suffixes[0]} files."
        )
    if extractor:
        return {it: _features(it.file, extractor, warnings) for it in items}
    warnings += unknown_words(items, tokenizer) if items else ()
    is_chat = bool(model.generate and model.generate.chat_template and tokenizer.chat_template)
    return {it: _tokens(" ".join(it.texts), tokenizer, is_chat) for it in items}


def _features(file: Path, extractor: Any, warnings: list[str]) -> Any:
    wave, rate = read_wave(file, extractor.sampling_rate), extractor.sampling_rate
    if len(wave) > getattr(extractor, "n_samples", math.inf):
        warnings.append("Recordings were cut to the length that the model takes.")
    return extractor(wave, sampling_rate=rate, return_tensors="pt")[extractor.model_input_names[0]]


def _tokens(line: str, tokenizer: Any, is_chat: bool) -> Any:
    if is_chat:
        chat = [{"role": "user", "content": line}]
        with patches.CHAT_TEMPLATE_CLOCK.replaced(_STOPPED_CLOCK):
            tokens = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
    else:
        tokens = tokenizer(line, return_tensors="pt")
    if not tokens["input_ids"].numel():
        raise InputError(f"The tokenizer makes no token of {line!r}. Is it this model's?")
    return tokens["input_ids"]


def require_positions(drives: Sequence[Greedy], bound: int | None, what: str) -> int:
    """Returns the positions that they need."""
    tokens = drives[0].settings.tokens
    needed = max(it.prefix.shape[1] for it in drives) + tokens
    if bound and needed > bound:
        raise ModelError(
            f"The longest prompt and its {tokens} tokens need {needed} positions, and {what}"
            f" {bound}. Shorten the prompts, or ask for fewer tokens."
        )
    return needed


class _Prepared(Exception):
    pass


def _greedy(module: Any, given: torch.Tensor, tokenizer: Any, settings: Generate) -> Greedy:
    """transformers itself says what the decoder starts with, and how it changes the logits."""

    def stop(
        model: Any, input_ids: Any, logits_processor: Any, generation_config: Any, **others: Any
    ) -> None:
        raise _Prepared(input_ids, logits_processor, generation_config.eos_token_id)

    options = {"do_sample": False, "num_beams": 1, "max_new_tokens": settings.tokens}
    try:
        module.generate(given, custom_generate=stop, **options)
    except _Prepared as prepared:
        prefix, processors, ends = prepared.args
        encoded = given if module.config.is_encoder_decoder else None
        return Greedy(prefix, processors, as_list(ends), tokenizer, settings, encoded)
    raise ModelError(
        f"{type(module).__name__} has a loop of its own. Write that as an opgap.Model's drive."
    )


def _methods(
    module: Any, drives: Sequence[Greedy], settings: Generate, warnings: tuple[str, ...]
) -> dict[str, LoadedModel]:
    from opgap.tasks.engine.inputs.sources import cached

    longest = max(drives, key=lambda drive: drive.prefix.shape[1]).prefix
    most = getattr(module.config.get_text_config(decoder=True), "max_position_embeddings", None)
    require_positions(drives, settings.cache_length, "'cache_length' is")
    needed = require_positions(drives, most, "the model takes")
    dims: dict[str, Bounds] = {}
    shapes: dict[str, Shape] = {}
    if settings.prefill == "by_token" or longest.shape[1] == 1:
        longest = longest[:, :1]
    else:
        dims[TOKENS] = 1, longest.shape[1]
        shapes = {"input_ids": (1, TOKENS), "cache_position": (TOKENS,)}
    args, length = (longest, torch.arange(longest.shape[1])), settings.cache_length or needed
    if not module.config.is_encoder_decoder:
        decoder = cached.CausalDecoder(module, length).eval()
        return {FORWARD: LoadedModel(decoder, args, warnings=warnings, dims=dims, shapes=shapes)}
    inputs = sorted(
        (it.encoder_input for it in drives if it.encoder_input is not None), key=torch.numel
    )
    encoder = cached.Encoder(module).eval()
    with torch.no_grad():
        shortest, encoded = encoder(inputs[0]), encoder(inputs[-1])
    for name, axis, pair in (
        ("inputs", "source", (inputs[0], inputs[-1])),
        ("encoded", "encoded", (shortest, encoded)),
    ):
        if pair[0].shape != pair[1].shape:
            dims[axis] = pair[0].shape[1], pair[1].shape[1]
            shapes[name] = (1, axis, *pair[1].shape[2:])
    decoder = cached.CrossDecoder(module, length).eval()
    return {
        ENCODER: LoadedModel(encoder, (inputs[-1],), warnings=warnings, dims=dims, shapes=shapes),
        DECODER: LoadedModel(decoder, (*args, encoded), dims=dims, shapes=shapes),
    }
