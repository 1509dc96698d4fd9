"""How a program that someone else exported takes tokens, as its arguments and constants tell."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.export import ExportedProgram

from opgap.configs.models import ModelConfig
from opgap.configs.targets import FORWARD
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.inputs.sources.generation import DECODER, ENCODER, Generated, Greedy
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.loaded import LoadedModel
from opgap.tasks.engine.model.signature import Signature, Slot
from opgap.tasks.engine.model.writes import last_writers
from opgap.tasks.graphs.saving import output_values

Role = Literal["tokens", "positions", "mask", "encoded"]
Methods = Mapping[str, Callable[..., Any]]
_POSITIONS = re.compile(r"offset|step|index|idx")
_LIKELY = (FORWARD, "text_decoder", DECODER, "decode")
_KNOWN = (
    "opgap can call a decoder that keeps its own cache and takes token ids [1, n]. It may also take"
    " their positions, a mask of ones and an encoder's output. For another kind, give --inputs, or"
    " write the loop as an opgap.Model's drive."
)


class _NoDecoder(Exception):
    pass


@dataclass(frozen=True)
class Method:
    name: str
    signature: Signature

    def __call__(self, methods: Methods, *tensors: torch.Tensor) -> Any:
        """Its first output."""
        slots = self.signature.slots
        given = [it.to(slot.example.dtype) for it, slot in zip(tensors, slots, strict=True)]
        args, kwargs = self.signature.nest(given)
        return pytree.tree_leaves(methods[self.name](*args, **kwargs))[0]


@dataclass(frozen=True)
class Convention:
    decoder: Method
    roles: tuple[Role, ...]
    has_cache: bool
    encoder: Method | None
    vocabulary: int

    @property
    def lengths(self) -> range:
        """How many tokens a call may take."""
        return self.decoder.signature.slots[self.roles.index("tokens")].lengths[1]

    def run(self, greedy: Greedy, methods: Methods) -> Generated:
        seen: list[torch.Tensor] = []

        def decode(ids: torch.Tensor, positions: torch.Tensor, *encoded: torch.Tensor) -> Any:
            seen.append(ids)
            start = int(positions[0]) if self.has_cache else 0
            for chunk in torch.cat(seen, 1)[:, start:].split(self.lengths[-1], 1):
                logits = self.decoder(methods, *self._arguments(chunk, start, *encoded))
                start += chunk.shape[1]
            return logits

        encoders = {ENCODER: partial(self.encoder, methods)} if self.encoder else {}
        return greedy({DECODER: decode, **encoders})

    def _arguments(
        self, ids: torch.Tensor, start: int, *encoded: torch.Tensor
    ) -> Iterator[torch.Tensor]:
        each = torch.arange(start, start + ids.shape[1])
        for role, slot in zip(self.roles, self.decoder.signature.slots, strict=True):
            if role == "positions":
                whole = each[None] if slot.example.dim() == 2 else each
                yield whole if slot.fits(whole.shape) else torch.full_like(slot.example, start)
            else:
                yield encoded[0] if role == "encoded" else ids if role == "tokens" else ids >= 0


def convention_of(methods: Mapping[str, LoadedModel], model: ModelConfig) -> Convention:
    own = {name: Method(name, Signature(it, model)) for name, it in methods.items()}
    encoder = next((it for name, it in own.items() if name.endswith(ENCODER)), None)
    order = sorted(own, key=lambda name: (*_LIKELY, name).index(name))
    reasons = []
    for name in (it for it in order if own[it] is not encoder):
        try:
            return _as_decoder(own[name], methods[name], encoder)
        except _NoDecoder as error:
            reasons.append(f"{name} {error}")
    why = reasons[0] if reasons else "it has only an encoder"
    raise ModelError(f"The program cannot be given prompts: {why}. {_KNOWN}")


def _as_decoder(method: Method, loaded: LoadedModel, encoder: Method | None) -> Convention:
    signature, roles = method.signature, list[Role]()
    for slot in signature.slots:
        role = _role_of(slot, "tokens" in roles)
        if role in roles or role is None or (role == "encoded" and encoder is None):
            raise _NoDecoder(f"takes '{slot.name}', {slot.shape_text}")
        roles.append(role)
    if "tokens" not in roles:
        raise _NoDecoder("takes no token ids")
    program = loaded.model
    assert isinstance(program, ExportedProgram)
    logits = output_values(program)[0]
    if not (torch.is_tensor(logits) and logits.is_floating_point() and logits.dim() in (2, 3)):
        raise _NoDecoder("does not return logits first")
    written = program.graph_signature.buffers_to_mutate or last_writers(program)
    encoder = encoder if "encoded" in roles else None
    found = Convention(method, tuple(roles), bool(written), encoder, int(logits.shape[-1]))
    if len(found.lengths) == 1 and not (written and 1 in found.lengths):
        raise _NoDecoder(
            f"takes exactly {found.lengths[0]} token(s){', and has no cache' * (not written)}"
        )
    return found


def _role_of(slot: Slot, has_tokens: bool) -> Role | None:
    name, example = slot.name.lower(), slot.example
    if "mask" in name:
        return "mask" if example.dim() == 2 and example.all() else None
    if example.is_floating_point():
        return "encoded" if example.dim() == 3 else None
    if example.dim() < 2 or "pos" in name or (has_tokens and _POSITIONS.search(name)):
        return "positions"
    return "tokens" if example.dim() == 2 and 1 in slot.lengths[0] else None
