"""Writing, replacing and deleting files and folders so that a kill, or Google Drive, does no harm."""

import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from fastgrpo.core.errors import RunError, UserError

PARTIAL = ".partial-"

_NO_ROOM = "Free some space, or move the folder to a larger disk and give that as --output."
_DISK_GONE = "Check the disk, or mount it again."
_NO_ROOM_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DISK_GONE_ERRORS = (errno.EIO, errno.ENOTCONN, errno.EROFS, errno.ESTALE)


def check_writable(path: Path) -> None:
    """Refuse a path that cannot be written to. It tries a temporary file, since permissions do not tell all."""
    try:
        existing = next(folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder))
        TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another --output.") from error


@contextmanager
def explaining_disk_errors(folder: Path, then: str) -> Iterator[None]:
    """Turn a full or lost disk, or the loss of `folder`, into an error with a remedy. `then` says what follows it."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        # safetensors, tokenizers and torch each wrap the system's error in one of their own.
        text = " ".join(map(str, error_chain(error)))
        for number in _NO_ROOM_ERRORS + _DISK_GONE_ERRORS:
            if os.strerror(number) in text:
                remedy = _NO_ROOM if number in _NO_ROOM_ERRORS else _DISK_GONE
                raise RunError(f"Cannot go on in {folder}: {os.strerror(number)}. {remedy} {then}") from error
        if os.strerror(errno.ENOENT) in text and f"{folder}/" in text and not folder.exists():
            raise moved_error(folder, then) from error
        raise


def moved_error(folder: Path, then: str) -> RunError:
    remedy = "Put it back, or give its new place."
    return RunError(f"{folder} was moved, renamed or deleted while it was in use. {remedy} {then}")


def error_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush_to_disk(path: Path) -> None:
    """Call fsync on a file or a folder, where the file system supports it."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


@contextmanager
def staged(path: Path, *, large: bool = False) -> Iterator[Path]:
    """Yield a hidden path at which to write a file or make a folder, and move it to `path` once it is whole.

    A file replaces the old one in a single step. A `large` file or a folder first moves the old one aside, to `delete`
    it. After an error, `path` is as it was.
    """
    new = partial_path(path.parent)
    old = partial_path(path.parent)
    try:
        yield new
        for written in (*filter(Path.is_file, new.rglob("*")), new):
            flush_to_disk(written)
        if (large or new.is_dir()) and os.path.lexists(path):
            path.rename(old)
        new.replace(path)
        flush_to_disk(path.parent)
    finally:
        if os.path.lexists(old) and not os.path.lexists(path):
            old.rename(path)
        delete(new)
        delete(old)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden, temporary folder in `parent`, for files that may be large."""
    folder = partial_path(parent)
    folder.mkdir()
    try:
        yield folder
    finally:
        delete(folder)


@contextmanager
def provisional_folder(path: Path) -> Iterator[None]:
    """Create the folder and its parents, and remove them again if they stay empty."""
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for folder in created:
                folder.rmdir()


def partial_path(parent: Path) -> Path:
    """Return a new name in `parent` that marks unfinished work, which the next run there may delete."""
    return parent / f"{PARTIAL}{secrets.token_hex(8)}"


def discard(path: Path) -> None:
    """Rename and then delete `path`, so that a kill never leaves half of it under its name."""
    delete(path.rename(partial_path(path.parent)))


def delete(path: Path) -> None:
    """Remove a file or a folder, as far as that is possible.

    Files are emptied first, because Google Drive moves them to a trash that counts against its quota.
    """
    if path.is_symlink() or not path.is_dir():
        _truncate(path)
        with suppress(OSError):
            path.unlink()
        return
    for folder, _, names in os.walk(path):
        for name in names:
            _truncate(Path(folder, name))
    shutil.rmtree(path, ignore_errors=True)


def _truncate(path: Path) -> None:
    """Empty the file, unless a link still needs its content, or a reader that could crash without it."""
    with suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "wb") as file:
        if os.fstat(file.fileno()).st_nlink <= 1 and not _is_open_elsewhere(file.fileno()):
            file.truncate(0)


def _is_open_elsewhere(descriptor: int) -> bool:
    """Return whether another program has the file open, which Linux shows by refusing a write lease."""
    if sys.platform != "linux":
        return True
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # or whoever opens it now would end this process
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN  # any other error means a file system without leases
    return False
