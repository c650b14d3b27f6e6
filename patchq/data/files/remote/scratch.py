"""A private folder for downloads, which is removed however its process ends."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from patchq.core import system

ENDING = ".patchq-downloads"

# The janitor waits for its pipe to close. It leaves the job's processes first, so that a kill of them all misses it.
_JANITOR = """
import os, shutil, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if sys.argv[2] == "True" and os.fork():
    os._exit(0)
sys.stdin.read()
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""
_UNUSED_FOR, _UNUSED_ELSEWHERE_FOR = 10, 86_400
"""The seconds after which a folder without a lock counts as left. Another node's lock may not show here."""

_held: list[int] = []
"""The janitor's pipe and the folder's lock. A fork closes them, so that they end with the process that made them."""


def new_folder() -> Path:
    """Make an empty folder for one download."""
    os.makedirs(own := _own_folder(os.getpid()), 0o700, exist_ok=True)  # A system may clear it in a long job.
    return Path(tempfile.mkdtemp(dir=own))


@functools.cache
def _own_folder(_process: int) -> str:
    _remove_left_folders()
    folder = os.path.join(tempfile.gettempdir(), f"{system.node_name()}-{secrets.token_hex(8)}{ENDING}")
    reading, writing = os.pipe()
    _held.append(writing)
    command, nothing = [sys.executable, "-I", "-S", "-c", _JANITOR, folder, str(system.HAS_WORKERS)], subprocess.DEVNULL
    janitor = subprocess.Popen(command, stdin=reading, stdout=nothing, stderr=nothing, start_new_session=True)
    os.close(reading)
    if system.HAS_WORKERS:  # It has forked.
        janitor.wait()
    os.mkdir(folder, 0o700)  # Only now, so that a kill at any moment leaves nothing.
    _held.extend(filter(None, [system.shared_lock(Path(folder))]))
    return folder


def _remove_left_folders() -> None:
    """Remove the folders whose janitors have died too, as when a whole container is killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"*{ENDING}") if system.HAS_WORKERS else ():
        with contextlib.suppress(OSError):
            wait = _UNUSED_FOR if folder.name.startswith(system.node_name()) else _UNUSED_ELSEWHERE_FOR
            if time.time() - folder.stat().st_mtime > wait and not system.has_shared_lock(folder):
                shutil.rmtree(folder)


def _close_in_a_fork() -> None:
    while _held:
        os.close(_held.pop())


system.at_fork(after_in_child=_close_in_a_fork)
