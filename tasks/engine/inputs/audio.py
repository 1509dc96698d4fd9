"""Samples from recordings, through a speech model's own feature extractor."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.items import Batch, Item, batches
from opgap.tasks.engine.model.signature import Signature

_RATES = range(1_000, 768_001)
_RIFF_HEADER_BYTES = 8
# What a program that writes to a pipe puts in place of the length.
_UNKNOWN_LENGTH = 0x7FFF0000


def read_recordings(
    items: Sequence[Item], extractor: Any, signature: Signature, warnings: list[str]
) -> Iterator[Batch]:
    if extractor is None:
        raise InputError(
            f"{items[0].name} is sound, which only an hf: speech model knows how to prepare."
            " Save your model's own features as .npy instead."
        )
    slot, rate = signature.slots[0], extractor.sampling_rate
    warnings += signature.taken_from_the_example([slot.name])
    for full, own in batches(items, len(slot.example)):
        waves = [read_wave(item.file, rate) for item in full]
        features = [extractor(wave, sampling_rate=rate)[slot.name][0] for wave in waves]
        # Time is the last axis of some extractors' features, and the first of others'.
        longest = np.max([each.shape for each in features], axis=0).tolist()
        shape = [slot.nearest(axis, length) for axis, length in enumerate(longest, 1)]
        # Whisper's extractor cuts by itself.
        is_too_long = max(map(len, waves)) > getattr(extractor, "n_samples", np.inf)
        if is_too_long or np.greater(longest, shape).any():
            warnings.append("Recordings were cut to the length that the model takes.")
        fitted = [_padded_or_cut(torch.as_tensor(each), shape) for each in features]
        yield Batch(signature.complete({slot.name: torch.stack(fitted)}, str(own[0].file)), own)


def _padded_or_cut(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    extra = [wanted - have for wanted, have in zip(shape, tensor.shape, strict=True)]
    return torch.nn.functional.pad(tensor, [end for it in reversed(extra) for end in (0, it)])


def read_wave(file: Path, wanted_rate: int) -> npt.NDArray[np.float32]:
    """In one channel, from -1 to 1."""
    # Only now, since SciPy takes a second to import.
    import soundfile
    from scipy.signal import resample_poly

    try:
        with file.open("rb") as stream:
            header = stream.read(_RIFF_HEADER_BYTES)
        # libsndfile would return the part that is there.
        promised = int.from_bytes(header[4:], "little") if header[:4] == b"RIFF" else 0
        if file.stat().st_size < promised < _UNKNOWN_LENGTH or len(header) < _RIFF_HEADER_BYTES:
            raise ValueError("it is empty or cut short")
        stored, rate = soundfile.read(file, always_2d=True)
        if not stored.size or rate not in _RATES:
            raise ValueError(f"it holds {len(stored)} samples at {rate} Hz")
    except Exception as error:
        reason = getattr(error, "error_string", str(error)).rstrip(".")
        raise InputError(
            f"{file} cannot be read: {reason}. Save it again, as WAV or FLAC."
        ) from None
    return np.asarray(resample_poly(stored.mean(axis=1), wanted_rate, rate), dtype=np.float32)
