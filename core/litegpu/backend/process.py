"""What keeps drivers and locks safe from fork() and from the garbage collector."""

from __future__ import annotations

import _thread
import atexit
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import DeviceError

_EXIT_PATIENCE = 10.0

# Plain containers, since a finalizer may run in the middle of any use of them.
_locks: set[weakref.ref[Any]] = set()
_deferred: list[Callable[[], None]] = []
# The id of the process, once for each use of a driver.
_driver_users: list[int] = []


def new_lock() -> threading.RLock:
    """A lock that `run_when_safe` knows of, and that a forked child finds free."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _all_locks() -> list[Any]:
    return [lock for reference in list(_locks) if (lock := reference()) is not None]


def held_here(lock: Any) -> bool:
    return bool(lock._is_owned())


def _is_free(lock: Any) -> bool:
    # Trying to take it would leave it held, if Ctrl-C came before the release. `locked` is new in Python 3.14.
    return repr(lock).startswith("<unlocked")


def run_when_safe(cleanup: Callable[[], None]) -> None:
    """For finalizers, which may interrupt any thread at any point, a plugin's own threads too.

    Plugins are only called under one of our locks. While none is held, this thread is in the middle of
    nothing that `cleanup` needs, so it runs at once. Otherwise it waits its turn on a thread of its own.
    """
    if all(map(_is_free, _all_locks())):
        cleanup()
        return
    _deferred.append(cleanup)
    try:
        # `threading` takes locks of its own to start one.
        _thread.start_new_thread(_run_deferred, (cleanup,))
    except RuntimeError:
        _deferred.remove(cleanup)


def _run_deferred(cleanup: Callable[[], None]) -> None:
    try:
        cleanup()
    finally:
        with suppress(ValueError):
            _deferred.remove(cleanup)


@atexit.register
def finish_deferred() -> None:
    """No thread may be inside a driver when the process unloads it."""
    deadline = time.monotonic() + _EXIT_PATIENCE
    while _deferred and time.monotonic() < deadline:
        time.sleep(0.001)


def fork_error() -> DeviceError:
    return DeviceError(
        "this process was forked after litegpu had started a GPU driver, and drivers do not survive fork(); "
        "start processes with multiprocessing's 'spawn' method, or use litegpu only after the fork"
    )


def check_not_forked() -> None:
    if _driver_users and _driver_users[0] != os.getpid():
        raise fork_error()


@contextmanager
def starting_drivers(found: list[Any]) -> Iterator[None]:
    """Bars forked children from every driver, unless the block leaves `found` without a device."""
    check_not_forked()
    _driver_users.append(os.getpid())
    yield
    if not found or len(_driver_users) > 1:
        _driver_users.pop()


def _after_fork() -> None:
    # The threads that held these do not exist in the child.
    _deferred.clear()
    for lock in _all_locks():
        if not held_here(lock):
            lock._at_fork_reinit()
    if _driver_users:
        _skip_native_exit_handlers()


def _skip_native_exit_handlers() -> None:
    """Mesa's joins threads that only the parent has, and crashes. Python's own shutdown still comes first."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
