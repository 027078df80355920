"""Checks of numbers, words and texts. ctypes would cut short what does not fit."""

from collections.abc import Mapping
from operator import index
from typing import Any, Literal, SupportsIndex

from ._errors import ArgumentError

Side = Literal["auto", "kernel", "host"]
SIDES = {"auto": 0, "kernel": 1, "host": 2}

MAX_INT = 2**31 - 1
MAX_WORD = 2**64 - 1
MAX_BYTES = 2**46


def number(name: str, value: SupportsIndex, most: int = MAX_INT, least: int = 0) -> int:
    try:
        result = index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not least <= result <= most:
        raise ArgumentError(f"{name} is {result}; allowed: {least} to {most}")
    return result


def choice(name: str, value: Any, allowed: Mapping[str, int]) -> int:
    try:
        return allowed[value]
    except (KeyError, TypeError):
        raise ArgumentError(f"{name} is {value!r}; allowed: {', '.join(allowed)}") from None


def text(name: str, value: str | None) -> bytes | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise ArgumentError(f"{name} contains a null character")
    return value.encode()


def blob(name: str, value: bytes, size: int) -> bytes:
    result = bytes(memoryview(value))
    if len(result) != size:
        raise ArgumentError(f"{name} has {len(result)} bytes, and must have {size}")
    return result
