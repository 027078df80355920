"""Checks a call's arguments while the kernel is compiled, and lowers each to a 64-bit integer."""

from typing import Any

import triton.language as tl

from ._version import changed

try:
    from triton._utils import type_canonicalisation_dict
except ImportError as error:
    raise ImportError(changed(error)) from error

# Triton takes an object with `data_ptr` for a pointer to its `dtype`, and has no types of a library's own.
# A tensor is a constant pointer only on request, so three rare ones of those stand for Ferry's values.
type_canonicalisation_dict.update(ferry_port="ku16", ferry_port_table="ku32", ferry_team_port="ku1")
PORT, TABLE, TEAM = (tl.pointer_type(tag, const=True) for tag in (tl.uint16, tl.uint32, tl.int1))
_NAMES = [(PORT, "a port"), (TABLE, "a port table"), (TEAM, "a team's port")]
if tl.pointer_type(tl.uint16) == PORT:
    raise ImportError(changed("a port has the type of a tensor"))

# In the order of <ferry/types.h>.
_DATATYPES = [tl.int8, tl.uint8, tl.int16, tl.uint16, tl.int32, tl.uint32, tl.int64, tl.uint64]
_DATATYPES += [tl.float8e4nv, tl.float8e5, tl.float16, tl.bfloat16, tl.float32, tl.float64]
_REDUCTIONS = ["sum", "product", "min", "max", "average"]
_DEADLINE = -2


def _describe(value: Any) -> str:
    if not isinstance(value, tl.tensor):
        return repr(value)
    if value.type.is_block():
        return f"a block of {value.dtype}"
    return next((name for kind, name in _NAMES if value.dtype == kind), str(value.dtype))


def _expected(call: str, parameter: str, dtype: Any) -> str | None:
    """Returns what the parameter takes, unless that is a scalar of this type."""
    element = dtype.element_ty if dtype.is_ptr() and dtype not in (PORT, TABLE, TEAM) else None
    if parameter in ("port", "table", "team"):
        kind, name = _NAMES[("port", "table", "team").index(parameter)]
        return None if kind == dtype else name
    if parameter == "word":
        return None if element in (tl.int64, tl.uint64) else "a pointer to a 64-bit integer"
    if parameter in ("dst", "src") and call.startswith("team"):
        return None if element in _DATATYPES else "a pointer to integers or floats"
    if dtype.is_int() and not dtype.is_bool():
        return None
    return "a region's ref" if parameter in ("dst", "src") else "an integer"


def lower(call: str, arguments: dict[str, Any], semantic: Any) -> list[Any]:
    words = []
    for parameter, argument in arguments.items():
        value = argument.value if isinstance(argument, tl.constexpr) else argument
        if parameter == "op":
            allowed = _REDUCTIONS[:-1] if call == "team_reduce" else _REDUCTIONS
            if not isinstance(value, str) or value not in allowed:
                raise ValueError(f"{call}: op must be one of {', '.join(allowed)}, not {_describe(value)}")
            pointer = arguments["src" if call == "team_reduce" else "dst"]
            numbers = _DATATYPES.index(pointer.dtype.element_ty), allowed.index(value)
            words += [semantic.full([], number, tl.int64) for number in numbers]
            continue
        if parameter == "timeout_ns" and value is None:
            value = _DEADLINE
        tensor = semantic.to_tensor(value) if isinstance(value, int) else value
        is_scalar = isinstance(tensor, tl.tensor) and not tensor.type.is_block()
        if expected := _expected(call, parameter, tensor.dtype if is_scalar else tl.void):
            raise TypeError(f"{call}: {parameter} must be {expected}, not {_describe(value)}")
        words.append(semantic.cast(tensor, tl.int64))
    return words
