"""Makes one decoder for each way of taking tokens, and last one that cannot generate."""

import sys

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.export import Dim, export

LENGTH, WIDTH, WORDS, END = 24, 8, 30, 19
TOKENS = Dim("tokens", max=LENGTH - 1)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers, self.head = nn.ModuleList([nn.Linear(WIDTH, WIDTH)]), nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        return self.attend(ids, torch.arange(ids.shape[1]), lambda keys: keys)

    def attend(self, ids, positions, remember):
        hidden = self.words(ids.long())[0] + self.places(positions)
        keys = remember(self.layers[0](hidden))
        is_later = torch.arange(keys.shape[0])[None] > positions[:, None]
        weights = (hidden @ keys.T).masked_fill(is_later, -1e9).softmax(-1)
        return self.head(hidden + 3 * weights @ keys)[None]


class EachPosition(Attending):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(LENGTH, WIDTH))

    def forward(self, input_ids, cache_position):
        def remember(keys):
            return self.cache.index_copy_(0, cache_position, keys)

        return self.attend(input_ids, cache_position, remember)


class FirstPosition(EachPosition):
    def forward(self, tokens, options):
        positions = options["input_pos"].long() + torch.arange(tokens.shape[1])
        return super().forward(tokens, positions)[:, -1]


def lower(model, args, kwargs=None, shapes=None, **others):
    program = export(model.eval().requires_grad_(False), args, kwargs, dynamic_shapes=shapes)
    to_edge_transform_and_lower(
        {"forward": program, **others},
        partitioner=[XnnpackPartitioner()],
        constant_methods={"get_eos_ids": [END], "get_max_context_len": LENGTH},
    ).to_executorch()


if __name__ == "__main__":
    ids, start = torch.zeros(1, 3, dtype=torch.long), torch.zeros(1, dtype=torch.int32)
    named = {"input_ids": ids, "cache_position": torch.arange(3)}
    lower(EachPosition(), (), named, {"input_ids": {1: TOKENS}, "cache_position": {0: TOKENS}})
    if "--all" in sys.argv:
        shapes = {1: TOKENS}, {"input_pos": None}
        lower(FirstPosition(), (ids.int(), {"input_pos": start}), shapes=shapes)
        other = export(nn.Softmax(-1), (torch.zeros(1, WORDS),))
        lower(FirstPosition(), (ids[:, :1].clone(), {"input_pos": start}), sampler=other)
        lower(Attending(), (ids,), shapes=({1: TOKENS},))
        lower(Attending(), (ids,))
