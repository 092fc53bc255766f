"""Making `fork` safe at any moment.

A child inherits its parent's locks without the threads that would release them, and SQLite's record of its file locks
without the locks. So a fork waits until no other thread is inside `held_off()`, and open connections are closed first.
"""

import logging  # noqa: F401  Its own fork hook takes a lock that the threads we wait for need, so ours must come later.
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from typing import Any

_LONGEST_WAIT_SECONDS = 10  # longer than a request waits for the store

_Hooks = dict[weakref.ref[Any], str]  # the name of the method to call on each object
_before: _Hooks = {}
_in_child: _Hooks = {}
_inside: set[int] = set()  # threads
_forking = threading.Lock()
_forker: int | None = None


class held_off:
    """No fork happens within this block. It may be nested, and costs no lock unless a fork is under way."""

    __slots__ = ("_outermost",)

    def __enter__(self) -> None:
        thread = get_ident()
        self._outermost = thread not in _inside
        if not self._outermost:
            return
        _inside.add(thread)
        if _forker not in (None, thread):
            _inside.discard(thread)
            with _forking:
                _inside.add(thread)

    def __exit__(self, *_: object) -> None:
        if self._outermost:
            _inside.discard(get_ident())


def under_way() -> bool:
    return _forker is not None


def before_each(method: Callable[[], None]) -> None:
    """Call this bound method before each fork, for as long as its object lives. One for each object."""
    _register(_before, method)


def in_each_child(method: Callable[[], None]) -> None:
    """Call this bound method in each new child, for as long as its object lives. One for each object."""
    _register(_in_child, method)


def _register(hooks: _Hooks, method: Any) -> None:
    hooks[weakref.ref(method.__self__, hooks.pop)] = method.__name__


def _call(hooks: _Hooks) -> None:
    for reference, name in hooks.copy().items():
        if (owner := reference()) is not None:
            getattr(owner, name)()


def _prepare() -> None:
    global _forker
    _forking.acquire()
    _forker, deadline = get_ident(), time.monotonic() + _LONGEST_WAIT_SECONDS
    while _inside - {_forker} and time.monotonic() < deadline:
        time.sleep(0.001)
    _call(_before)


def _resume_parent() -> None:
    global _forker
    if _forker == get_ident():
        _forker = None
        _forking.release()


def _start_child() -> None:
    global _forker, _forking
    _forker, _forking = None, threading.Lock()
    _inside.intersection_update({get_ident()})
    _call(_in_child)


with suppress(AttributeError):  # Windows has no fork
    os.register_at_fork(before=_prepare, after_in_parent=_resume_parent, after_in_child=_start_child)
