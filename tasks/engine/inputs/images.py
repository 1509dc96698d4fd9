"""Samples from pictures."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from opgap.configs.models import ModelConfig
from opgap.tasks.engine.inputs.pixels import PictureReader
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.items import Batch, Item, batches
from opgap.tasks.engine.model.loaded import LoadedModel
from opgap.tasks.engine.model.signature import Signature, Slot

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Preprocessing scales the short side up first, which takes gigabytes for a mere strip.
_MOST_ASPECT_RATIO = 200

Prepare = Callable[[Image.Image], torch.Tensor]


def read_images(
    items: Sequence[Item],
    model: ModelConfig,
    loaded: LoadedModel,
    signature: Signature,
    warnings: list[str],
) -> Iterator[Batch]:
    slots = [slot for slot in signature.slots if _channel_axis(slot) is not None]
    if len(slots) != 1:
        found = ", ".join(f"{slot.name} {slot.shape_text}" for slot in signature.slots)
        raise InputError(
            f"Images need exactly one argument shaped [batch, 1, 3 or 4 channels, height, width],"
            f" but the model takes: {found}. Save the samples as .npz instead."
        )
    (slot,) = slots
    extents = signature.dynamism.extents.get(slot.name, {})
    is_normalized = model.image_mean is not None or model.image_std is not None
    prepare = None if is_normalized else loaded.prepare_image
    if prepare is None and not is_normalized and slot.example.is_floating_point():
        warnings.append(
            "Pixels were scaled to 0..1. To normalize them, set image_mean and image_std."
        )
    axis = _channel_axis(slot) or 1
    channels, rows = slot.example.shape[axis], 2 if axis == 1 else 1

    def fit(image: Image.Image, first: Image.Image) -> torch.Tensor:
        height, width = slot.nearest(rows, first.height), slot.nearest(rows + 1, first.width)
        if rows in extents and extents[rows] == extents.get(rows + 1):
            height = width = min(height, width)
        fitted = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(fitted)).reshape(height, width, channels)
        if slot.example.is_floating_point():
            mean = _per_channel(model.image_mean or (0.0,), channels, "image_mean")
            deviation = _per_channel(model.image_std or (1.0,), channels, "image_std")
            pixels = (pixels / 255 - mean) / deviation
        return pixels.permute(2, 0, 1)

    pictures = PictureReader([item.file for item in items], _MODES[channels], warnings)
    warnings += signature.taken_from_the_example([slot.name])
    for full, own in batches(items, len(slot.example)):
        batch = [item.file for item in full]
        images = [pictures.open(file) for file in batch]
        tensors = [
            _prepared_to_fit(prepare, image, file, slot, rows) if prepare else fit(image, images[0])
            for image, file in zip(images, batch, strict=True)
        ]
        stacked = torch.stack(tensors).movedim(1, axis)
        yield Batch(signature.complete({slot.name: stacked}, str(batch[0])), own)


def _prepared_to_fit(
    prepare: Prepare, image: Image.Image, file: Path, slot: Slot, rows: int
) -> torch.Tensor:
    """Some preprocessing keeps a picture's proportions, and the program has its own."""
    tensor = _prepared(prepare, image, file)
    size = [slot.nearest(at, length) for at, length in enumerate(tensor.shape[1:], rows)]
    height, width = slot.example.shape[rows : rows + 2]
    is_alone_and_fits = len(slot.example) == 1 and size == [*tensor.shape[1:]]
    if is_alone_and_fits or tensor.shape[1:] == (height, width):
        return tensor
    return _prepared(prepare, ImageOps.fit(image, (width, height)), file)


def _prepared(prepare: Prepare, image: Image.Image, file: Path) -> torch.Tensor:
    try:
        if max(image.size) > _MOST_ASPECT_RATIO * min(image.size):
            raise ValueError(f"one side is more than {_MOST_ASPECT_RATIO} times the other")
        return prepare(image)
    except (ValueError, RuntimeError, TypeError) as error:
        raise InputError(
            f"{file} has {image.width}×{image.height} pixels, which the model's preprocessing"
            f" cannot take: {str(error).rstrip('.')}. Crop it, or remove it."
        ) from None


def _channel_axis(slot: Slot) -> int | None:
    shape = slot.example.shape
    return next((axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in _MODES), None)


def _per_channel(values: tuple[float, ...], channels: int, field: str) -> torch.Tensor:
    if len(values) not in (1, channels):
        raise InputError(
            f"'{field}' has {len(values)} values, but the model takes {channels} channels."
        )
    return torch.tensor(values)
