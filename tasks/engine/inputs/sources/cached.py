"""Decoders with a static cache in their buffers. Importing this imports transformers."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache, StaticCache
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer
from transformers.integrations import executorch as exportable
from transformers.modeling_outputs import BaseModelOutput

from opgap.tasks.compat import patches

_BUFFER_NAMES = {"keys": "key_cache", "values": "value_cache"}
_Place = tuple[dict[Any, Any], Any, str]
"""Where a cache has a tensor: a dictionary and its key, with the name of the buffer for it."""


class CausalDecoder(torch.nn.Module):
    """transformers' own wrapper knows only keys and values, and a hybrid model has more."""

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model, self.static_cache = model, _static_cache(model, length)
        # A layer makes its tensors in its first call. With zeros, they are as good as none.
        with torch.no_grad():
            _call(model, self.static_cache, torch.arange(1), input_ids=torch.zeros(1, 1).long())
        for holder, key, name in _places(self.static_cache):
            self.register_buffer(name, holder[key].zero_(), persistent=False)

    def forward(self, input_ids: torch.Tensor, cache_position: torch.Tensor) -> Any:
        with _cache_in_buffers(self):
            for holder, key, name in _places(self.static_cache):
                if name.startswith("cumulative_length"):
                    holder[key].copy_(cache_position[0])
                elif key not in _BUFFER_NAMES:
                    # No mask hides what an earlier text, or the memory's last user, left there.
                    holder[key].masked_fill_(cache_position[0] == 0, 0)
            return _call(self.model, self.static_cache, cache_position, input_ids=input_ids)


def is_recurrent(model: Any) -> bool:
    return not all(hasattr(it, "keys") for it in _static_cache(model, 1).layers)


def _static_cache(model: Any, length: int) -> Any:
    cache = StaticCache(config=model.config.get_text_config(decoder=True), max_cache_len=length)
    # A sliding window branches on the position, which export cannot follow.
    cache.layers = [
        StaticLayer(length) if type(it) is StaticSlidingWindowLayer else it for it in cache.layers
    ]
    return cache


def _call(model: Any, cache: Any, positions: torch.Tensor, **inputs: Any) -> Any:
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    layers = getattr(cache, "self_attention_cache", cache).layers
    # Before transformers 5.4, a cache is told its position and keeps none.
    if not any(map(_counts_its_length, layers)):
        inputs["cache_position"] = positions
    inputs["cache" if is_renamed else "past_key_values"] = cache
    return model(**inputs, use_cache=True).logits


class Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.get_encoder()

    def forward(self, inputs: torch.Tensor) -> Any:
        return self.encoder(inputs).last_hidden_state


class CrossDecoder(exportable.Seq2SeqLMDecoderExportableModuleWithStaticCache):
    def __init__(self, model: Any, length: int) -> None:
        # It looks for the head under this name, and sizes the cache by this configuration.
        stand_in = torch.nn.Module()
        stand_in.lm_head = model.get_output_embeddings()
        vars(stand_in).update(
            get_decoder=model.get_decoder, config=model.config.get_text_config(decoder=True)
        )
        super().__init__(stand_in, length, batch_size=1)
        # Its own forward would leave out what a model does around its head, such as T5's scale.
        del self.decoder, self.lm_head
        self.model = model

    def forward(
        self, input_ids: torch.Tensor, cache_position: torch.Tensor, encoded: torch.Tensor
    ) -> Any:
        # The program has no memory of the last recording, so eager PyTorch must have none either.
        fresh = EncoderDecoderCache(self.static_cache, DynamicCache(config=self.config))
        with _cache_in_buffers(self):
            for layer in filter(_counts_its_length, self.static_cache.layers):
                layer.cumulative_length.copy_(cache_position[0])
            given = BaseModelOutput(last_hidden_state=encoded)
            return _call(
                self.model,
                fresh,
                cache_position,
                decoder_input_ids=input_ids,
                encoder_outputs=given,
            )


def _counts_its_length(layer: Any) -> bool:
    own = (it for name, it in vars(layer).items() if name.startswith("cumulative_length"))
    return any(map(torch.is_tensor, own))


def _places(cache: Any) -> Iterator[_Place]:
    for number, layer in enumerate(cache.layers):
        for name, value in [*vars(layer).items()]:
            if torch.is_tensor(value):
                yield vars(layer), name, f"{_BUFFER_NAMES.get(name, name)}_{number}"
            elif isinstance(value, dict):
                own = [key for key, it in value.items() if torch.is_tensor(it)]
                yield from ((value, key, f"{name}_{number}{f'_{key}' * bool(key)}") for key in own)


@contextlib.contextmanager
def _cache_in_buffers(module: Any) -> Iterator[None]:
    """A cast or an export swaps the buffers, and the cache would keep the old tensors."""
    with contextlib.ExitStack() as undo:
        for holder, key, name in _places(module.static_cache):
            if hasattr(module, name):
                undo.enter_context(patches.changed_items(holder, {key: getattr(module, name)}))
        yield
