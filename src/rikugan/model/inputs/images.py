"""Reading an image as people save them: any mode, with or without transparency, turned upright by its EXIF tag."""

from __future__ import annotations

import base64
import io
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps, UnidentifiedImageError

from rikugan.core.errors import PromptError

MOST_PIXELS = 150_000_000
_THUMBNAIL_SIDE = 64
_PREVIEW_SIDE = 512
_ROW_HEIGHT, _GAP, _IN_A_ROW = 384, 12, 3
SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def read_image(source: Any) -> Image.Image:
    """A path, a file's bytes, a PIL image, or an array of bytes [height, width(, channel)], as RGB."""
    name = str(source) if isinstance(source, str | os.PathLike) else "The image"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = _open(source)
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            return _as_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise PromptError(f"{name} has more than {MOST_PIXELS // 10**6} million pixels. Scale it down.") from None
    except PromptError:
        raise
    except FileNotFoundError:
        raise PromptError(f"There is no image {name}. Give a file on this machine: nothing is downloaded.") from None
    except UnidentifiedImageError:
        raise PromptError(f"{name} is damaged, or in none of these formats: {', '.join(_FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, TypeError) as error:
        raise PromptError(f"{name} can't be read as an image ({error}). Copy or save it again.") from error


def preview(image: Image.Image, longest: int = _PREVIEW_SIDE) -> str:
    width, height = (max(1, round(side * longest / max(image.size))) for side in image.size)
    buffer = io.BytesIO()
    image.resize((width, height)).save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()


def thumbnail(encoded: str) -> str:
    """A `preview` made much smaller. Empty if it is damaged, as that of someone else's file may be."""
    try:
        return preview(read_image(base64.b64decode(encoded)), _THUMBNAIL_SIDE)
    except ValueError:
        return ""


def side_by_side(
    images: Sequence[tuple[tuple[int, int], str]],
) -> tuple[list[tuple[float, float, float, float]], tuple[int, int], str]:
    """Images, each as its size and its `preview`, in rows on one sheet: where each lies, its size, and its preview."""
    frames: list[tuple[int, int, int, int]] = []
    for number, ((width, height), _) in enumerate(images):
        scale = min(_ROW_HEIGHT / height, 2 * _ROW_HEIGHT / width)
        left, top = frames[-1][2] + _GAP if number % _IN_A_ROW else 0, number // _IN_A_ROW * (_ROW_HEIGHT + _GAP)
        frames.append((left, top, left + max(1, round(width * scale)), top + max(1, round(height * scale))))
    sheet = Image.new("RGB", (max(frame[2] for frame in frames), max(frame[3] for frame in frames)), "#202020")
    for (left, top, right, bottom), (_, encoded) in zip(frames, images, strict=True):
        with suppress(ValueError):  # a damaged preview leaves its place empty
            sheet.paste(read_image(base64.b64decode(encoded)).resize((right - left, bottom - top)), (left, top))
    return list(frames), sheet.size, preview(sheet, min(max(sheet.size), 2 * _PREVIEW_SIDE))


def sample_image() -> Image.Image:
    """Draw the image that the page opens on for a classifier: a ball under a sky.

    Returns:
        A PIL image of 112 × 84 pixels, always the same one.

    Example:
        >>> rk.sample_image().size
    """
    image = ImageOps.colorize(Image.linear_gradient("L").resize((112, 84)), "#3b78c4", "#d6ecff")
    drawing = ImageDraw.Draw(image)
    drawing.rectangle((0, 62, 112, 84), fill="#4c9a3f")
    drawing.ellipse((52, 30, 92, 70), fill="#e2462f")
    return image


def _open(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray) and source.dtype == np.uint8:
        return Image.fromarray(source)
    if not isinstance(source, bytes | str | os.PathLike):
        raise PromptError(f"An image is one path, PIL image, uint8 array or file's bytes, not {type(source).__name__}.")
    data = source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        most = float(values.max())
        full = 65535 if image.mode.startswith("I;16") else next((top for top in (1, 255, 65535) if most <= top), most)
        image = Image.fromarray((values * (255 / full)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # on white, as a viewer shows it, not on whatever colour the hidden pixels have
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
