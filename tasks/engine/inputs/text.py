"""Samples from text: one line each, through a tokenizer."""

from collections.abc import Iterator, Sequence
from typing import Any

from opgap.configs.models import ModelConfig
from opgap.tasks.engine.inputs.files import list_items
from opgap.tasks.engine.inputs.tensor_files import array_names
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.items import Batch, Item, batches
from opgap.tasks.engine.model.signature import Signature

_LINES_LOOKED_AT = 256
TOKEN_TYPES = "token_type_ids"
_TOKENIZER_OUTPUTS = ("input_ids", "attention_mask", TOKEN_TYPES)


def longest_line(model: ModelConfig, tokenizer: Any) -> int:
    """In tokens, over the model's test and calibration text. 0 if it has none."""
    items = list_items([*model.inputs, *model.calibration], model.columns, [])
    return max((len(tokenizer(*it.texts)["input_ids"]) for it in items if it.texts), default=0)


def has_token_types(model: ModelConfig, tokenizer: Any) -> bool:
    """Whether its samples tell the two texts of a pair apart. A model takes zeros without them."""
    is_typed = TOKEN_TYPES in getattr(tokenizer, "model_input_names", ())
    return any(
        len(it.texts) > 1 and is_typed
        if it.texts
        else TOKEN_TYPES in (it.values or array_names(it.file))
        for it in list_items([*model.inputs, *model.calibration], model.columns, [])
    )


def read_sentences(
    items: Sequence[Item], tokenizer: Any, signature: Signature, warnings: list[str]
) -> Iterator[Batch]:
    if tokenizer is None:
        raise InputError(
            f"{items[0].file.name} is text, which needs a tokenizer. The model has no tokenizer"
            " files of its own. Set 'tokenizer' or --tokenizer to a Hugging Face repository or"
            " folder."
        )
    fields = _fields_by_argument(signature)
    ids = next(slot for slot in signature.slots if fields.get(slot.name) == "input_ids")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    warnings += signature.taken_from_the_example(fields)
    warnings += unknown_words(items, tokenizer)
    for full, own in batches(items, len(ids.example)):
        batch = [*map(list, zip(*(item.texts for item in full), strict=False))]
        longest = max(map(len, tokenizer(*batch)["input_ids"]))
        length = ids.nearest(1, longest)
        if longest > length:
            warnings.append(f"Lines were cut to {length} tokens, the length that the model takes.")
        tokens = tokenizer(
            *batch,
            padding="max_length",
            truncation=True,
            max_length=length,
            return_tensors="pt",
            return_attention_mask=True,
            return_token_type_ids=True,
        )
        given = {name: tokens[field] for name, field in fields.items()}
        yield Batch(signature.complete(given, own[0].file.name), own)


def unknown_words(items: Sequence[Item], tokenizer: Any) -> Iterator[str]:
    lines = [text for item in items[:_LINES_LOOKED_AT] for text in item.texts]
    tokens = [it for ids in tokenizer(lines, add_special_tokens=False)["input_ids"] for it in ids]
    if 2 * (unknown := tokens.count(tokenizer.unk_token_id)) > len(tokens):
        yield (
            f"{unknown / len(tokens):.0%} of the text becomes the unknown token, so a pass says"
            " little. Check that the tokenizer is this model's, and knows the language."
        )


def _fields_by_argument(signature: Signature) -> dict[str, str]:
    """Which of the tokenizer's outputs each argument takes."""
    fields: dict[str, str] = {}
    for slot in signature.slots:
        name = slot.name.rpartition(".")[2].lower()
        if slot.example.dim() != 2:
            continue
        if name in _TOKENIZER_OUTPUTS:
            fields[slot.name] = name
        elif name in ("segment_ids", "type_ids", "token_types"):
            fields[slot.name] = TOKEN_TYPES
        elif name in ("mask", "attn_mask"):
            fields[slot.name] = "attention_mask"
        elif "input_ids" not in fields.values() and not slot.example.is_floating_point():
            fields[slot.name] = "input_ids"
    if list(fields.values()).count("input_ids") != 1:
        raise InputError(
            "Text needs one integer argument shaped [batch, length] for the token ids."
            " Call it 'input_ids', or save the samples as .npz."
        )
    return fields
