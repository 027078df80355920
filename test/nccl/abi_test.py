"""Compares libferry-nccl.so and its declarations with NCCL's own library and header, and with the docs."""

import re
import sys
import tempfile
from pathlib import Path

from programs import BUILD, SOURCE, Skip, main, run

LIBRARY = BUILD / "src/nccl/libferry-nccl.so"
OURS = SOURCE / "src/nccl/abi.h"
TEXT = re.sub(r"/\*.*?\*/", "", OURS.read_text(), flags=re.DOTALL)
PROTOTYPES = {
    name: line for line, name in re.findall(r"^(\w[\w *]*?\b(nccl\w+)\([^;#]*;)", TEXT, re.MULTILINE)
}


def exports(library):
    return set(re.findall(r" [A-Z] (\w+)$", run("nm", "-D", "--defined-only", library).stdout, re.MULTILINE))


def nccl_folder():
    """The prefix of an installed NCCL 2.28, with CUDA's headers in reach."""
    for prefix in (Path("/usr/local/cuda"), Path("/usr")):
        header = prefix / "include/nccl.h"
        if header.exists() and "NCCL_VERSION_CODE 228" in header.read_text():
            return prefix
    raise Skip("NCCL 2.28 is not installed")


def output_of(header, body, *flags):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text(f'#include <stdio.h>\n#include <stddef.h>\n#include "{header}"\n{body}')
        run("cc", "-I/usr/local/cuda/include", source, "-o", source.with_suffix(""), *flags)
        return run(source.with_suffix("")).stdout


def test_it_exports_each_call_and_its_profiling_name_and_replaces_libnccl():
    profiling_names = {"p" + name for name in PROTOTYPES if name != "ncclResetDebugInitInternal"}
    assert len(PROTOTYPES) > 50 and exports(LIBRARY) == set(PROTOTYPES) | profiling_names
    dynamic = run("readelf", "-d", LIBRARY).stdout
    assert set(re.findall(r"NEEDED.*\[lib(\w+)", dynamic)) <= {"numa", "c", "dl", "pthread"}
    ask = "import ctypes; n = ctypes.CDLL('libnccl.so.2'); print(n.ncclGetVersion(None))"
    done = run(sys.executable, "-c", ask, LD_PRELOAD=str(LIBRARY), NCCL_DEBUG="WARN")
    assert "+ferry" in done.stdout and done.stdout.endswith("4\n") and "version is NULL" in done.stderr


def test_the_docs_name_every_call():
    page = (SOURCE / "docs/nccl.md").read_text()
    assert [name for name in PROTOTYPES if f"`{name}`" not in page] == []


def test_it_exports_all_that_nccl_does():
    found = sorted(nccl_folder().glob("lib*/libnccl.so.2")) + sorted(Path("/usr/lib").glob("*/libnccl.so.2"))
    if not found:
        raise Skip("NCCL's library is not beside its header")
    # Releases before 2.28.7 have fewer calls, and export the linker's own symbols too.
    theirs = {name for name in exports(found[0]) if "nccl" in name}
    assert "ncclAllReduce" in theirs and theirs <= exports(LIBRARY), theirs - exports(LIBRARY)
    if "NCCL_VERSION_CODE 22809" in (nccl_folder() / "include/nccl.h").read_text():
        assert exports(LIBRARY) == exports(found[0]), exports(LIBRARY) ^ exports(found[0])


def test_the_constants_and_layouts_are_nccls():
    names = re.findall(r"\w+", " ".join(re.findall(r"enum \{(.*?)\}", TEXT, re.DOTALL)))
    names += ["NCCL_CONFIG_UNDEF_INT", "NCCL_SPLIT_NOCOLOR", "NCCL_SHRINK_ABORT", "NCCL_WIN_COLL_SYMMETRIC"]
    names += ["NCCL_VERSION_CODE / 100", "config.size", "config.magic"]
    names += [f"sizeof({name})" for name in ("ncclUniqueId", "ncclResult_t", "ncclRedOp_t", "ncclDataType_t")]
    fields = re.search(r"size_t size;(.*?)\} ncclConfig_t", TEXT, re.DOTALL)[1]
    for field in re.findall(r"(\w+)[,;]", fields):
        names += [f"offsetof(ncclConfig_t, {field})"] + ([] if field == "version" else [f"config.{field}"])
    lines = "".join(f'printf("{name} %ld\\n", (long)({name}));\n' for name in names)
    body = f"int main(void) {{ ncclConfig_t config = NCCL_CONFIG_INITIALIZER;\n{lines}}}"
    assert len(names) > 60 and output_of(OURS, body) == output_of(nccl_folder() / "include/nccl.h", body)


def test_the_prototypes_are_nccls():
    header = nccl_folder() / "include/nccl.h"
    theirs = set(re.findall(r"^\w[\w *]*?\b(nccl\w+)\(", header.read_text(), re.MULTILINE))
    assert "ncclAllReduce" in theirs and theirs <= set(PROTOTYPES), theirs - set(PROTOTYPES)
    output_of(header, "\n".join([*(PROTOTYPES[name] for name in sorted(theirs)), "int main(void) {}"]))


main(globals())
