"""Reads samples from the paths that a sweep names."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from opgap.configs.models import AUDIO_SUFFIXES, IMAGE_SUFFIXES, RAW_SUFFIX, ModelConfig
from opgap.configs.sources import loader_in
from opgap.tasks.engine.inputs.audio import read_recordings
from opgap.tasks.engine.inputs.files import list_items
from opgap.tasks.engine.inputs.images import read_images
from opgap.tasks.engine.inputs.loaders import read_loader
from opgap.tasks.engine.inputs.raw import read_raw
from opgap.tasks.engine.inputs.tensor_files import read_tensor_file
from opgap.tasks.engine.inputs.text import read_sentences
from opgap.tasks.engine.inputs.values import numbers_taken_by, read_values
from opgap.tasks.engine.model.items import Batch, Item
from opgap.tasks.engine.model.loaded import LoadedModel
from opgap.tasks.engine.model.signature import Signature


def read_samples(
    paths: Sequence[Path],
    model: ModelConfig,
    loaded: LoadedModel,
    signature: Signature,
    warnings: list[str],
    has_labels: bool = False,
) -> Iterator[Batch]:
    """Checked samples, one at a time. What the user should know is added to `warnings`."""

    def every_sample() -> Iterator[Batch]:
        numbers = None if loaded.tokenizer else numbers_taken_by(signature)
        listed = list_items(paths, model.columns, warnings, has_labels, numbers)
        for kind, group in itertools.groupby(listed, _kind):
            items = list(group)
            if kind == "image":
                yield from read_images(items, model, loaded, signature, warnings)
            elif kind == "text":
                yield from read_sentences(items, loaded.tokenizer, signature, warnings)
            elif kind == "audio":
                yield from read_recordings(items, loaded.feature_extractor, signature, warnings)
            elif kind == "values":
                yield from read_values(items, signature)
            elif kind == "raw":
                yield from (read_raw(item, signature, warnings) for item in items)
            else:
                for item in items:
                    read = read_loader if loader_in(item.file) else read_tensor_file
                    yield from read(item, model, signature, warnings, has_labels)

    return itertools.islice(every_sample(), model.max_samples)


def _kind(item: Item) -> str:
    if item.texts or item.values is not None:
        return "text" if item.texts else "values"
    kinds = {"image": IMAGE_SUFFIXES, "audio": AUDIO_SUFFIXES, "raw": [RAW_SUFFIX]}
    suffix = RAW_SUFFIX if item.parts else item.file.suffix.lower()
    return next((kind for kind, known in kinds.items() if suffix in known), "tensors")
