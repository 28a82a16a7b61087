"""Reads pictures in the forms that data holds them, and puts them in their prompts."""

import binascii
import re
import unicodedata
import zipfile
from collections.abc import Mapping, Sequence
from io import BytesIO
from numbers import Number
from os import PathLike
from pathlib import Path
from posixpath import normpath
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
from PIL.Image import Image, fromarray

from fastgrpo.core import imagefiles
from fastgrpo.core.pictures import Picture, with_pictures
from fastgrpo.core.records import Chat

Folder = Path | zipfile.Path

PART = "<image:>"  # where a message had an image part, until its picture is read
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_IN_ARCHIVE = re.compile(r"zip://(?P<name>.+)::(?P<archive>/.+)")  # as `datasets` names a file in a local one
_BASE64 = re.compile(r"(data:[\w/+.-]*;base64,|(?=iVBORw0KGg|/9j/|R0lGOD|UklGR).{64})")  # or how a format begins in it
_FILE = re.compile(r"\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|heic|ppm|svg)(\?\S*)?\Z", re.IGNORECASE)


def is_picture(cell: Any, folder: Folder) -> bool:
    """Return whether the cell may be meant as a picture, or a list of them. It may still be a broken one."""
    if isinstance(cell, list | tuple):
        return any(isinstance(each, list) or is_picture(each, folder) for each in cell)
    if not isinstance(cell, str):
        return not isinstance(cell, Number | None)
    text = cell.strip()
    if is_plainly_picture(text) or _URL.match(text):
        return True
    return 0 < len(text.encode(errors="replace")) < 256 and _find(text, folder).is_file()


def is_plainly_picture(cell: Any) -> bool:
    """Return whether the cell is a picture, or a list of them, whatever its column is called."""
    if isinstance(cell, list | tuple):
        return any(map(is_plainly_picture, cell))
    if isinstance(cell, Mapping):
        return cell.keys() == {"bytes", "path"}
    if isinstance(cell, str | PathLike):
        return bool(_BASE64.match(str(cell)) or _FILE.search(str(cell).strip()))
    return isinstance(cell, Image)


def read_picture(cell: Any, folder: Folder) -> Picture:
    """Read a path from `folder`, bytes, base64 or a Pillow image. Raises ValueError if that gives no picture."""
    if isinstance(cell, Picture):
        return cell
    if isinstance(cell, Mapping):  # as `datasets`, OpenAI and Anthropic wrap one
        inner = next((cell[key] for key in ("bytes", "path", "url") if cell.get(key)), None)
        return read_picture(f"data:;base64,{cell['data']}" if cell.get("data") else inner, folder)
    if isinstance(cell, BytesIO):
        cell = cell.getvalue()
    elif isinstance(cell, np.ndarray) and cell.dtype == np.uint8 and cell.shape[2:] in ((), (3,), (4,)):
        cell = fromarray(cell)
    if isinstance(cell, bytes | Image):
        return Picture.of(cell)
    if not isinstance(cell, str | PathLike):
        raise ValueError(f"a picture is a file's path, its bytes or a Pillow image, not {cell!r:.60}")
    return Picture.of(_source(str(cell).strip(), folder))


def _source(text: str, folder: Folder) -> imagefiles.Source:
    if _BASE64.match(text):
        try:
            return imagefiles.from_uri(text if text.startswith("data:") else f",{text}")
        except binascii.Error as error:
            raise ValueError(f"the picture's base64 cannot be read: {error}") from error
    in_archive = _IN_ARCHIVE.fullmatch(text)
    if in_archive and zipfile.is_zipfile(in_archive["archive"]):
        text, folder = in_archive["name"], zipfile.Path(in_archive["archive"])
    elif text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    elif _URL.match(text):
        host = urlsplit(text).hostname  # the rest may hold a key
        raise ValueError(
            f"the picture is a URL on {host}, and fastgrpo fetches none. Download it and give its path, "
            "or return its bytes from task.transform"
        )
    file = _find(text, folder)
    if isinstance(file, Path):
        return file.absolute()
    if not file.is_file():
        raise ValueError(f"there is no file {file}")
    try:
        with file.open("rb") as stream:
            return stream.read(imagefiles.MAX_BYTES)
    except (OSError, RuntimeError, zipfile.BadZipFile) as error:
        raise ValueError(f"{file} cannot be unpacked: {error}") from error


def _find(name: str, folder: Folder) -> Folder:
    """Return the file. Windows writes backslashes, and macOS keeps a name's accents apart from their letters."""
    forward = name.replace("\\", "/")
    files: list[Folder] = []
    for each in (name, forward, unicodedata.normalize("NFD", forward)):
        if isinstance(folder, Path):
            files.append(folder / (Path(each).expanduser() if each.startswith("~/") else each))
        else:
            files.append(zipfile.Path(folder.root, normpath(folder.at + each)))
    try:
        return next((file for file in files if file.is_file()), files[0])
    except OSError as error:
        raise ValueError(f"{name!r:.60} cannot be a picture's path: {error.strerror}") from error


def in_text(text: str, pictures: Sequence[Picture]) -> str:
    """Put the pictures in the text, unless a template has printed them already."""
    unplaced = [picture for picture in pictures if str(picture) not in text]
    return with_pictures([text], unplaced)[0] if unplaced else text


def without_pictures(chat: Chat) -> Chat:
    messages = ({key: value for key, value in message.items() if key != "images"} for message in chat)
    return tuple(message | {"content": message["content"].replace(PART, "")} for message in messages)


def in_chat(chat: Chat, beside: Sequence[Picture], folder: Folder) -> tuple[Chat, list[Picture]]:
    """Return the chat with its pictures in place, and those. The ones `beside` it fill parts that name none.

    Raises ValueError if pictures and places do not match.
    """
    messages = [dict(message) for message in chat]
    users = [message for message in messages if message["role"] == "user"]
    sources = [source for message in users for source in message.get("images", ())]
    empty = sum(source is None for source in sources)
    if empty and empty != len(beside):
        raise ValueError(f"the prompt has places for {empty} pictures, and the row has {len(beside)}")
    unused = iter(beside)
    pictures = []
    for message in users:
        own = [next(unused) if each is None else read_picture(each, folder) for each in message.pop("images", ())]
        for picture in own if PART in message["content"] else ():
            message["content"] = message["content"].replace(PART, str(picture), 1)
        message["content"] = in_text(message["content"], own)  # Ollama lists them beside the text
        pictures += own
    rest = [picture for picture in unused if not any(str(picture) in message["content"] for message in users)]
    if rest:
        for message, text in zip(users, with_pictures([each["content"] for each in users], rest), strict=True):
            message["content"] = text
    return tuple(messages), [*pictures, *beside]
