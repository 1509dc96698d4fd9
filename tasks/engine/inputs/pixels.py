"""Opens a picture as a viewer shows it, in 8 bits for each channel."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import numpy.typing as npt
import pi_heif
from PIL import Image, ImageFile, ImageOps, ImageStat, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

from opgap.tasks.engine.model.errors import InputError

pi_heif.register_heif_opener()
# Pillow goes by content and not by name, and would hand PostScript to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
_DEPTHS = (8, 10, 12, 16)
_NEARLY_WHITE = 230
_PNG_DEPTH = 24
_WIDE_PPM = re.compile(rb"P6(?:(?:\s|#.*\n)+\d+){2}(?:\s|#.*\n)+65535\s")


class PictureReader:
    def __init__(self, files: Sequence[Path], mode: str, warnings: list[str]) -> None:
        self._files, self._mode, self._warnings = files, mode, warnings

    def open(self, file: Path) -> Image.Image:
        with _opened(file) as image:
            if (wide := _wide_pixels(image, file)) is not None:
                narrow = Image.fromarray((wide >> (self._depth - 8)).clip(0, 255).astype(np.uint8))
                narrow.getexif().update(image.getexif())
                return self._flattened(ImageOps.exif_transpose(narrow))
            if image.mode in ("I", "F"):
                raise ValueError("its 32-bit pixels have no known range")
            return self._flattened(ImageOps.exif_transpose(image))

    @functools.cached_property
    def _depth(self) -> int:
        """Cameras put 8 to 12 bits into 16. One depth for all keeps a dark picture dark."""
        needed = 0
        for file in self._files:
            with _opened(file) as image:
                wide = _wide_pixels(image, file)
            has_alpha = wide is not None and wide.ndim == 3 and wide.shape[-1] in (2, 4)
            colours = wide[..., :-1] if wide is not None and has_alpha else wide
            needed = max(needed, 0 if colours is None else int(colours.max()).bit_length())
            if needed > _DEPTHS[-2]:
                return _DEPTHS[-1]
        depth = min(it for it in _DEPTHS if it >= needed)
        self._warnings.append(
            f"The 16-bit pictures use only {depth} bits, so {2**depth - 1} was taken for white."
        )
        return depth

    def _flattened(self, image: Image.Image) -> Image.Image:
        if self._mode == "RGBA" or not image.has_transparency_data:
            return image.convert(self._mode)
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        if alpha.histogram()[-1] == image.width * image.height:
            return image.convert(self._mode)
        is_white = alpha.getbbox() and min(ImageStat.Stat(image, alpha).mean[:3]) > _NEARLY_WHITE
        colour = "black" if is_white else "white"
        self._warnings.append(f"Pictures with transparent pixels were put on {colour}.")
        ground = Image.new("RGBA", image.size, colour)
        return Image.alpha_composite(ground, image).convert(self._mode)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            yield image
    except InputError:
        raise
    except Exception as error:
        reason = str(error)
        if isinstance(error, UnidentifiedImageError):
            known = f"it is damaged, or none of {', '.join(_FORMATS)}"
            reason = known if file.stat().st_size else "it is empty"
        raise InputError(
            f"{file} cannot be read as an image: {reason}. Remove it, or save it as PNG or JPEG."
        ) from None


def _wide_pixels(image: ImageFile.ImageFile, file: Path) -> npt.NDArray[Any] | None:
    """None unless it has 16 bits for each channel."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return np.asarray(image)
    # In colour, Pillow keeps only the high bytes.
    if isinstance(image, TiffImageFile) and 16 in image.tag_v2.get(BITSPERSAMPLE, ()):
        return (
            np.asarray(imagecodecs.tiff_decode(file.read_bytes())) if "RGB" in image.mode else None
        )
    content = file.read_bytes() if image.format in ("PNG", "PPM") else b""
    if image.format == "PNG" and content[_PNG_DEPTH] == 16:
        return np.asarray(imagecodecs.png_decode(content))
    # Pillow scales by the declared maximum, which is right unless that is just the type's.
    if header := _WIDE_PPM.match(content):
        shape = image.height, image.width, 3
        return np.frombuffer(content, ">u2", math.prod(shape), header.end()).reshape(shape)
    return None
