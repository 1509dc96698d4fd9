"""Reads samples from the paths that a sweep names."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from opgap.configs.sweep import AUDIO_SUFFIXES, IMAGE_SUFFIXES, TEXT_SUFFIXES, Model
from opgap.tasks.engine.samples.audio import read_recordings
from opgap.tasks.engine.samples.files import list_files
from opgap.tasks.engine.samples.images import read_images
from opgap.tasks.engine.samples.tensor_files import read_tensor_file
from opgap.tasks.engine.samples.text import read_sentences
from opgap.tasks.engine.tracing.loaded import LoadedModel
from opgap.tasks.engine.tracing.signature import Signature, Tensors


def read_samples(
    paths: Sequence[Path],
    model: Model,
    loaded: LoadedModel,
    signature: Signature,
    warnings: list[str],
) -> Iterator[Tensors]:
    """Checked samples, one at a time. What the user should know is added to `warnings`."""

    def every_sample() -> Iterator[Tensors]:
        for kind, group in itertools.groupby(list_files(paths), _kind):
            files = list(group)
            if kind == "image":
                yield from read_images(files, model, loaded, signature, warnings)
            elif kind == "text":
                yield from read_sentences(files, loaded.tokenizer, signature, warnings)
            elif kind == "audio":
                yield from read_recordings(files, loaded.feature_extractor, signature, warnings)
            else:
                for file in files:
                    yield from read_tensor_file(file, signature, warnings)

    return itertools.islice(every_sample(), model.max_samples)


def _kind(file: Path) -> str:
    kinds = {"image": IMAGE_SUFFIXES, "text": TEXT_SUFFIXES, "audio": AUDIO_SUFFIXES}
    return next((kind for kind, known in kinds.items() if file.suffix.lower() in known), "tensors")
