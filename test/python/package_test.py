"""What the package repeats of the C headers, and what its import does."""

import ctypes
import inspect
import os
import re
import sys
import tempfile
from pathlib import Path

import ferry
from ferry import _arguments, _buffer, _channel, _coll, _errors, _library, _tensor
from programs import SOURCE, run
from ranks import main

HEADERS = {path.name: path.read_text() for path in (SOURCE / "include/ferry").glob("*.h")}


def check_in_c(*conditions):
    lines = [f"#include <ferry/{name}>" for name in ("collective.h", "device.h", "ep.h")]
    lines += [f'_Static_assert({condition}, "{condition}");' for condition in conditions]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "check.c")
        source.write_text("\n".join(lines))
        run("cc", "-fsyntax-only", "-I", ferry.get_include(), source)


def test_structs_match_the_headers():
    structs = [kind for kind in vars(_library).values() if hasattr(kind, "_fields_")]
    conditions = [f"sizeof({kind.__name__}) == {ctypes.sizeof(kind)}" for kind in structs]
    for kind in structs:
        for name in (name for name, _ in kind._fields_ if name != "_words"):
            conditions += [f"offsetof({kind.__name__}, {name}) == {getattr(kind, name).offset}"]
            conditions += [f"sizeof((({kind.__name__} *)0)->{name}) == {getattr(kind, name).size}"]
    assert len(structs) > 10
    check_in_c(
        *conditions,
        f"sizeof(ferry_options) <= {ctypes.sizeof(_library.Options)}",
        f"sizeof(ferry_id) == {ctypes.sizeof(_library.Id)}",
        f"sizeof(ferry_region_blob) == {ctypes.sizeof(_library.RegionBlob)}",
        "sizeof(ferry_ref) == 4",
    )


def test_constants_match_the_headers():
    values = {"NONE": _library.NONE, "AGAIN": _errors.AGAIN, "COLL_TAGS": _channel.MAX_TAG + 1}
    values |= {"MAX_WAIT": _channel._MAX_WAIT, **_coll.REDUCTIONS}
    values |= {"SIDE_" + name: value for name, value in _arguments.SIDES.items()}
    values |= {"MEMORY_" + name: value for name, value in _buffer._MEMORIES.items()}
    values |= {
        name: value
        for name, value in vars(_coll).items()
        if re.fullmatch("[A-Z][A-Z_]+", name) and type(value) is int
    }
    for name, datatype in _tensor.DATATYPES.items():
        if datatype.code is not None:
            values[re.sub("float8_|fn$|loat|(?<=u)int|nt", "", name)] = datatype.code
    check_in_c(*(f"FERRY_{name.upper()} == {value}" for name, value in values.items()))


def test_functions_match_the_headers():
    letters = {"int": ctypes.c_int, "size_t": ctypes.c_size_t, "uint32_t": ctypes.c_uint32}
    functions = {name: each for name, each in vars(_library.lib).items() if name.startswith("ferry_")}
    assert len(functions) > 50
    for name, function in functions.items():
        parameters = re.search(rf"^\w[\w *]*\b{name}\(([^)]*)\);", "".join(HEADERS.values()), re.M)[1]
        for parameter, kind in zip(
            re.sub("^void$", "", parameters).split(",") * bool(function.argtypes),
            function.argtypes,
            strict=True,
        ):
            word = parameter.split()[0]
            if "*" in parameter or word.endswith(("_fn", "_stream")):
                assert kind in (ctypes.c_void_p, ctypes.c_char_p), name
            else:
                assert kind is letters.get(word.replace("enum", "int")) or kind.__name__ == word, name
        assert function.argtypes or parameters == "void", name


def test_each_status_has_an_exception():
    renamed = {"MEMORY": "OutOfMemory", "SYSTEM": "SystemCall"}
    statuses = re.findall(r"FERRY_ERR_(\w+) = (-\d+)", HEADERS["types.h"])
    assert len(statuses) == len(_errors.BY_STATUS) > 10
    for name, status in statuses:
        assert getattr(ferry, renamed.get(name, name.title().replace("_", "")) + "Error").status == int(
            status
        )


def test_the_import_loads_no_framework_and_starts_nothing():
    program = """
import os, sys, ferry
assert not {"numpy", "torch", "cupy", "triton"} & set(sys.modules)
assert "libcuda" not in open("/proc/self/maps").read() and len(os.listdir("/proc/self/task")) == 1
"""
    run(sys.executable, "-B", "-c", program)


def test_everything_public_is_typed_and_documented():
    assert os.path.exists(os.path.join(ferry.__path__[0], "py.typed"))
    manual = (SOURCE / "docs/python.md").read_text()
    for name in set(ferry.__all__) - {"Stream", "Tensor"}:
        public = getattr(ferry, name)
        assert public.__doc__ and name in manual, name
        if inspect.isclass(public) and not issubclass(public, Exception | tuple):
            for member in (member for member in dir(public) if not member.startswith("_")):
                assert getattr(public, member).__doc__, (name, member)
                assert re.search(rf"[`.]{member}\b", manual), (name, member)


main(globals())
