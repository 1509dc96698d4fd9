"""transformers' exportable modules with a static cache. Importing this imports transformers."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.integrations import executorch as exportable
from transformers.modeling_outputs import BaseModelOutput

from opgap.tasks.compat import patches


class CausalDecoder(exportable.TorchExportableModuleWithStaticCache):
    def __init__(self, model: Any, length: int) -> None:
        model.generation_config.update(use_cache=True, cache_implementation="static")
        super().__init__(model, batch_size=1, max_cache_len=length)

    def forward(self, input_ids: torch.Tensor, cache_position: torch.Tensor) -> Any:
        with _cache_in_buffers(self):
            return super().forward(input_ids=input_ids, cache_position=cache_position)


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
        is_renamed = "cache" in inspect.signature(self.model.forward).parameters
        with _cache_in_buffers(self):
            # Before transformers 5.4, a cache is told its position and keeps none.
            for layer in filter(_counts_its_length, self.static_cache.layers):
                layer.cumulative_length.copy_(cache_position[0])
            return self.model(
                decoder_input_ids=input_ids,
                encoder_outputs=BaseModelOutput(last_hidden_state=encoded),
                use_cache=True,
                **{}
                if _counts_its_length(self.static_cache.layers[0])
                else {"cache_position": cache_position},
                **{"cache" if is_renamed else "past_key_values": fresh},
            ).logits


def _counts_its_length(layer: Any) -> bool:
    return isinstance(getattr(layer, "cumulative_length", None), torch.Tensor)


@contextlib.contextmanager
def _cache_in_buffers(module: Any) -> Iterator[None]:
    """A cast or an export swaps the buffers, and the cache would keep the old tensors."""
    names = {"keys": "key_cache", "values": "value_cache", "cumulative_length": "cumulative_length"}
    with contextlib.ExitStack() as undo:
        for number, layer in enumerate(module.static_cache.layers):
            buffers = {
                own: getattr(module, f"{name}_{number}")
                for own, name in names.items()
                if hasattr(module, f"{name}_{number}")
            }
            undo.enter_context(patches.changed_items(vars(layer), buffers))
        yield
