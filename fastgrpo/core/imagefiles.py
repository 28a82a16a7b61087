"""Decodes an image as a viewer shows it, and writes one as text."""

import base64
import hashlib
import threading
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

Source = Path | bytes | Image.Image

MAX_PIXELS = 80_000_000
MAX_BYTES = 256 * 2**20
MAX_RATIO = 200  # between the sides. Qwen's processors refuse more
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow would run a program on some others
_LOADING = threading.Lock()  # several rows may share an image that has yet to read its file


def as_shown(source: Source) -> Image.Image:
    """Return the image upright, in sRGB, on white. Raises ValueError if it is missing, broken or too large."""
    name = str(source) if isinstance(source, Path) else "the picture"
    too_large = f"{name} has more than {MAX_PIXELS // 10**6} million pixels, which is the limit. Scale it down"
    try:
        image = _opened(source)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        shown = _in_srgb(ImageOps.exif_transpose(image))
    except FileNotFoundError:
        raise ValueError(f"there is no file {name}") from None
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except UnidentifiedImageError:
        raise ValueError(f"{name} is not an image in one of these formats: {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise ValueError(f"{name} cannot be read: {error}") from error
    if max(shown.size) > MAX_RATIO * min(shown.size):
        raise ValueError(f"{name} is more than {MAX_RATIO} times as long as it is wide, which is the limit")
    shown.info.clear()  # so that nothing turns it again, or passes on where a photo was taken
    return shown


def digest(image: Image.Image) -> str:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:16]


def to_uri(image: Image.Image, format: str) -> str:
    file = BytesIO()
    image.save(file, format)
    return f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def from_uri(uri: str) -> bytes:
    return base64.b64decode(uri.partition(",")[2])


def _opened(source: Source) -> Image.Image:
    if isinstance(source, Image.Image):
        if source.width * source.height <= MAX_PIXELS:
            with _LOADING:
                source.load()
        return source
    if isinstance(source, Path):
        if source.stat().st_size > MAX_BYTES or not source.is_file():
            raise OSError(f"it is not a file of at most {MAX_BYTES // 2**20} MiB")
        source = source.read_bytes()
    return Image.open(BytesIO(source), formats=_FORMATS)


def _in_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    elif image.mode == "F":  # from 0 to 1 or, as Pillow has it, to 255
        scale = 255 if image.getextrema()[1] <= 1 else 1  # type: ignore[operator]
        image = image.point(lambda value: value * scale).convert("L")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    colours = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers ignore a profile that does not fit, too
            own = image if image.mode in ("CMYK", "L") else colours
            srgb = ImageCms.createProfile("sRGB")
            colours = ImageCms.profileToProfile(own, BytesIO(profile), srgb, outputMode="RGB") or colours
    return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha) if alpha else colours
