"""Lets a language model write its own calibration text, many texts at a time."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from opgap.tasks.graphs.progress import counted
from opgap.tasks.graphs.samples import Call, Sample
from opgap.tasks.graphs.state import buffers_of

_MOST_TEXTS, _MOST_STATE_BYTES = 256, 1 << 30
_LONGEST = 256


class Writer:
    """It begins as all the prompts do, so a chat model writes both the question and the answer."""

    def __init__(
        self, module: GraphModule, state: Sequence[str], samples: Sequence[Sample]
    ) -> None:
        self._module, self._method = module, samples[0][0].method
        self._state = {name: it for name, it in buffers_of(module).items() if name in state}
        texts = [torch.cat([call.inputs[0] for call in it], 1)[0].tolist() for it in samples]
        # Of one prompt alone, nothing tells the template from the question.
        alike = itertools.takewhile(lambda it: len({*it}) == 1, zip(*texts, strict=False))
        shared = [it[0] for it in alike] if len({*map(tuple, texts)}) > 1 else []
        self._start = shared or texts[0][:1]
        self._firsts = [] if shared else [it[0] for it in texts]
        self._at_once = min(len(self._start), samples[0][0].inputs[0].shape[1])
        self.length = min(max(map(len, texts)), len(self._start) + _LONGEST)

    def write(
        self, tokens: int, seen: list[tuple[Any, torch.Tensor]], note: Callable[[Any, Any], None]
    ) -> list[Sample]:
        """The module's watchers append to `seen`. `note` gets that, for all texts at once."""

        def step(state: Mapping[str, Any], token: Any, place: int) -> tuple[Any, list[Any]]:
            seen.clear()
            given = token, torch.tensor([place])
            outputs = torch.func.functional_call(self._module, {**state}, given, tie_weights=False)
            # Only what it returns can leave vmap.
            return outputs[0], [it for _, it in seen]

        size = sum(it.nbytes for it in self._state.values())
        count = min(tokens // max(self.length - len(self._start), 1) + 1, _MOST_TEXTS)
        count = max(min(count, _MOST_STATE_BYTES // max(size, 1)), 1)
        state = {name: it.clone() for name, it in self._state.items()}
        for place, token in enumerate(self._start[:-1]):
            step(state, torch.tensor([[token]]), place)
        state = {name: it.expand(count, *it.shape).clone() for name, it in state.items()}
        texts, random = torch.tensor(self._start).repeat(count, 1), torch.Generator().manual_seed(0)
        if self._firsts:
            texts[:, 0] = torch.tensor(self._firsts).repeat(count)[:count]
        for place in counted(range(len(self._start) - 1, self.length - 1), "written token"):
            logits, inputs = torch.vmap(step, (0, 0, None))(state, texts[:, -1, None, None], place)
            for (watcher, _), given in zip(seen, inputs, strict=True):
                note(watcher, given)
            chances = logits.reshape(count, -1).float().softmax(1).cumsum(1)
            drawn = torch.searchsorted(chances, torch.rand(count, 1, generator=random))
            texts = torch.cat([texts, drawn.clamp(max=chances.shape[1] - 1)], 1)
        seen.clear()
        # As a prompt and its answer are fed.
        parts = torch.arange(texts.shape[1]).split(
            [self._at_once, *[1] * (self.length - self._at_once)]
        )
        return [[Call(self._method, (text[None, it], it)) for it in parts] for text in texts]
