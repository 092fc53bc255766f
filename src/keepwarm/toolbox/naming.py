"""Knowing a function again in another process of the same program."""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any


def name_of(function: Any) -> str:
    """`module:name`, or nothing for a lambda, a closure or an object's method, which no name leads back to."""
    plain = getattr(getattr(function, "func", function), "__wrapped__", getattr(function, "func", function))
    name = f"{getattr(plain, '__module__', '')}:{getattr(plain, '__qualname__', '')}"
    return name if look_up(name) is function else ""


def fingerprint(function: Any) -> str:
    """A hash of a function's own instructions and the plain values bound to it, but not of its name or docstring."""
    content = function = inspect.unwrap(function) if function else None
    if inspect.isfunction(function := getattr(function, "__func__", function)):
        bound = [*(function.__defaults__ or ()), *_captured(function)]
        content = _instructions(function.__code__), [value for value in bound if isinstance(value, str | int | float)]
    return hashlib.sha256(repr(content).encode(errors="replace")).hexdigest()[:16]


def _captured(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


@lru_cache(4096)
def _instructions(code: CodeType) -> list[Any]:
    return [(each.opname, _operand(each.argval)) for each in dis.get_instructions(code)]


def _operand(value: Any) -> Any:
    if isinstance(value, CodeType):
        return _instructions(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value  # a set's order differs by process


def look_up(name: str) -> Any:
    """Only among the modules that the program has loaded: nothing is imported because the store names it."""
    module, _, path = name.partition(":")
    try:
        return attrgetter(path)(sys.modules[module])
    except (KeyError, AttributeError):
        return None
