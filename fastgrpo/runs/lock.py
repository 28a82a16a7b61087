"""Keeps a second process out of a run folder, by a lease file: a mounted Google Drive has no flock."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import SoftFileLease, Timeout

from fastgrpo.core import UserError
from fastgrpo.core.disk import moved_error, provisional_folder
from fastgrpo.runs.folder import RunFolder

log = logging.getLogger(__name__)

_NAME = ".lock"
HEARTBEAT_SECONDS = 10.0
LEASE_SECONDS = 60.0


@contextmanager
def locked(folder: Path, activity: str = "training") -> Iterator[None]:
    path = folder.resolve() / _NAME
    lease = SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=HEARTBEAT_SECONDS)
    with provisional_folder(folder):
        if not _acquire(lease):
            owner = f"process {lease.pid}" if _is_held_on_this_machine(lease) else "another machine"
            raise UserError(f"{folder} is in use: {owner} is {activity} there. Stop it, or choose another --output.")
        try:
            yield
        finally:
            lease.release()


def check_in_place(run: RunFolder) -> None:
    """Stop a run whose folder has been moved away, before it writes to what may by now be another run's."""
    lease = SoftFileLease(run.path / _NAME, lease_duration=LEASE_SECONDS)
    if not run.config.exists() or (lease.pid and not lease.is_lock_held_by_us):
        raise moved_error(run.path, "With that as --output, the same command goes on from the last checkpoint.")


def _acquire(lease: SoftFileLease) -> bool:
    with suppress(Timeout):
        lease.acquire(timeout=0.2)
    # filelock takes over a dead holder's lease by an atomic exchange, which network and FUSE drives may lack.
    if not (lease.is_locked or _is_held_on_this_machine(lease) or _is_renewed(Path(lease.lock_file))):
        lease.break_lock()
        with suppress(Timeout):
            lease.acquire(timeout=0)
    return lease.is_locked


def _is_held_on_this_machine(lease: SoftFileLease) -> bool:
    """Return whether the holder has the lease file open. A suspended one does, though it renews nothing."""
    pid = lease.pid
    with suppress(psutil.Error):
        return bool(pid) and any(file.path == lease.lock_file for file in psutil.Process(pid).open_files())
    return False


def _is_renewed(path: Path) -> bool:
    """Wait until the holder renews its lease or the lease runs out, and return whether it was renewed."""
    with suppress(FileNotFoundError):
        renewed = path.stat().st_mtime
        deadline = min(renewed, time.time()) + LEASE_SECONDS
        seconds = deadline - time.time()
        if seconds > 0:
            log.info("Waiting up to %.0f s to see whether another process still uses %s.", seconds, path.parent)
        while time.time() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 10)
            if path.stat().st_mtime != renewed:
                return True
    return False
