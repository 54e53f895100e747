"""Decode a picture's file to the pixels that a viewer would show, at the size that the model takes."""

import errno
import hashlib
import io
import os
import struct
import warnings
from base64 import b64encode
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from acctrain import UsageError
from acctrain.errors import require, silenced
from acctrain.files.fields import Field
from acctrain.files.media import Unreadable
from acctrain.files.pictures import open_picture
from acctrain.files.pixels.copies import SIDE
from acctrain.files.rows import Row
from acctrain.files.table import Table

MAX_PIXELS = 80_000_000
BICUBIC = 3
AT_ONCE = 64
_BIT_DEPTHS = (8, 10, 12, 14, 16)
# These are a TIFF's tag, and one of its values.
_PHOTOMETRIC = 262
_WHITE_IS_ZERO = 0
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")  # some others run a program
_HEIC_BRANDS = {b"ftyp" + brand for brand in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")}
_MOST_THREADS = 8
_MOST_MEASURED = 128
_THUMBNAIL = 96


class Decoded(NamedTuple):
    """A decoded picture has its pixels, and what identifies it."""

    pixels: bytes
    """These are rows of grey or of RGB values."""
    digest: int
    """This is a hash of the file, so that it does not depend on the model."""
    converted: bool
    """This says whether Pillow's plain conversion to RGB, which transformers uses, would give other pixels."""
    miniature: np.ndarray
    """These are a few grey pixels, by which its copies are found."""


class ImageDecoding(NamedTuple):
    """A decoding says how a picture's file becomes a square of pixels."""

    size: int
    bit_depth: int | None = None
    """This is how many of their 16 bits the pictures use. Unset, each is taken to use as many as it needs."""
    heic: bool = True

    def cache_key(self) -> list[Any]:
        return [*self, pillow().__version__]

    def as_array(self, pixels: bytes) -> np.ndarray:
        """Return cached pixels as rows, columns and channels: one if they are grey, else three. It copies nothing."""
        return np.frombuffer(pixels, np.uint8).reshape(self.size, self.size, -1)

    def thumbnail(self, pixels: bytes) -> dict[str, str]:
        """Return a small JPEG of cached pixels, as a cell of the report's tables."""
        values = self.as_array(pixels)
        image = pillow().fromarray(values if values.shape[2] == 3 else values[..., 0])
        file = io.BytesIO()
        image.resize((_THUMBNAIL, _THUMBNAIL), BICUBIC).save(file, "JPEG", quality=85)
        return {"jpeg": b64encode(file.getvalue()).decode()}


def pillow(module: str = "Image") -> Any:
    require("PIL", "images", "pillow")
    return import_module(f"PIL.{module}")


def decode_rows(
    table: Table, rows: Iterable[Row], field: Field, decoding: ImageDecoding
) -> Iterator[list[tuple[Row, Decoded | Unreadable]]]:
    """Yield the rows with their pictures, some at a time and in order.

    Pillow lets go of the interpreter's lock, so threads help.
    """

    def decode(row: Row) -> Decoded | Unreadable:
        try:
            with _opened(table, row, field, heic=decoding.heic) as (file, image):
                _turn_upright(image)
                shown, converted = _in_8_bits(image, decoding.bit_depth)
                shown = shown.resize((decoding.size, decoding.size), BICUBIC)
                miniature = np.asarray(shown.convert("L").resize((SIDE, SIDE), BICUBIC)).ravel()
                file.seek(0)
                digest = int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])
                return Decoded(shown.tobytes(), digest, converted, miniature)
        except Unreadable as error:
            return Unreadable(*error.args)  # without the traceback, which holds the picture

    rows = iter(rows)
    while chunk := list(islice(rows, AT_ONCE)):
        with _quietly(), ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            decoded = list(pool.map(decode, chunk))
        yield list(zip(chunk, decoded, strict=True))


def usual_side(table: Table, field: Field, *, heic: bool) -> int:
    """Return the median of the longer sides, from the headers of rows that are spread evenly over the table."""
    sides: list[int] = []
    stride = 1
    with _quietly(), silenced("acctrain.files"):
        for number, row in enumerate(table.rows()):
            if number % stride == 0:
                with suppress(Unreadable), _opened(table, row, field, heic=heic) as (_, image):
                    sides.append(max(image.size))
                if len(sides) == _MOST_MEASURED:
                    sides = sides[::2]
                    stride = 2 * stride
    return int(np.median(sides or [0]))


def usual_bit_depth(table: Table, field: Field) -> int | None:
    """Return the bits that nine in ten of some 16-bit pictures fit in, or None if the sample has none."""
    rows = table.survey.rows
    brightest = []
    with _quietly():
        for row in rows[:: len(rows) // _MOST_MEASURED + 1]:
            with suppress(Unreadable), _opened(table, row, field, heic=False) as (_, image):
                if image.mode[0] == "I":
                    brightest.append(_brightest(np.asarray(image)))
    if not brightest:
        return None
    return next((depth for depth in _BIT_DEPTHS if np.quantile(brightest, 0.9, method="higher") < 2**depth), 16)


def _brightest(values: np.ndarray) -> float:
    """Return the highest value but for a few, such as a hot pixel or a burnt-in marker."""
    return float(np.quantile(values, 0.995, method="lower"))


@contextmanager
def _opened(table: Table, row: Row, field: Field, *, heic: bool) -> Iterator[tuple[io.BufferedIOBase, Any]]:
    """Yield a picture's file and its image, of which only the header has been read.

    Errors of the decoding that follows are turned into `Unreadable` too.
    """
    library = pillow()
    library.init()
    too_large = f"{row.where}: a picture may have {MAX_PIXELS // 10**6} million pixels. Shrink this one or remove it."
    try:
        with open_picture(table, row, field) as file:
            formats = [name for name in _FORMATS if name in library.OPEN]
            if heic and file.read(12)[4:] in _HEIC_BRANDS:
                require("pillow_heif", "images", "pillow-heif").register_heif_opener()
                formats.append("HEIF")
            file.seek(0)
            image = library.open(file, formats=formats)
            if image.width * image.height > MAX_PIXELS:
                raise UsageError(too_large)
            yield file, image
    except library.DecompressionBombError:
        raise UsageError(too_large) from None
    except (UsageError, Unreadable, MemoryError):
        raise
    except library.UnidentifiedImageError:
        raise Unreadable("whose file is no picture that can be read (save it as JPEG or PNG)") from None
    except Exception as error:  # the decoders and zipfile share no base class
        if isinstance(error, OSError) and error.errno and error.errno != errno.EINVAL:
            # The fault is not the file's, and a picture that was left out would stay out of the cache.
            raise UsageError(f"{row.where}: cannot read the picture: {error.strerror}.") from None
        raise Unreadable("whose picture is broken") from None


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield


def _turn_upright(image: Any) -> None:
    """Turn a picture as its EXIF tags say.

    Pillow turns it and then writes its tags again, which fails for the odd ones of many cameras.
    """
    image.load()
    with suppress(SyntaxError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error):
        pillow("ImageOps").exif_transpose(image, in_place=True)


def _in_8_bits(image: Any, bit_depth: int | None) -> tuple[Any, bool]:
    """Return the picture in the mode L or RGB, and whether that took more than Pillow's plain conversion."""
    if image.mode[0] in "IF":
        values = _scaled(np.asarray(image), bit_depth)
        inverse = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO  # Pillow heeds it up to 8 bits
        return pillow().fromarray(255 - values if inverse else values), True
    if image.has_transparency_data and (whole := image.convert("RGBA")).getextrema()[3][0] < 255:
        alpha = whole.getchannel("A")
        levels = np.array(whole.convert("L").histogram(alpha))
        # White strokes would vanish on white.
        shown = pillow().new("RGB", image.size, "black" if levels[240:].sum() > 0.95 * levels.sum() else "white")
        shown.paste(whole, mask=alpha)
        return shown, True
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return image if image.mode == mode else image.convert(mode), False


def _scaled(values: np.ndarray, bit_depth: int | None) -> np.ndarray:
    """Scale by the range of the whole data, so that a dark picture stays dark. A brighter one takes a wider range."""
    depths = [bit_depth or 8, *(depth for depth in _BIT_DEPTHS if depth > (bit_depth or 8))]
    is_float = values.dtype.kind == "f"
    ranges = [1, 255] if is_float else [2**depth - 1 for depth in depths]
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low = min(values.min(), 0)
    high = values.max()
    needed = high if is_float or high > ranges[-1] else _brightest(values)
    high = next((top for top in ranges if low == 0 and needed <= top), high)
    values = values.clip(max=high)
    values -= low
    values *= 255 / ((high - low) or 1)
    return values.round(out=values).astype(np.uint8)
