"""Compares libferry-nccl.so and its declarations with NCCL's own library and header, and with the docs."""

import re
import sys
import tempfile
from pathlib import Path

from programs import BUILD, SOURCE, TORCH, Skip, main, python_of, run

LIBRARY = BUILD / "src/nccl/libferry-nccl.so"
OURS = SOURCE / "src/nccl/abi.h"
TEXT = re.sub(r"/\*.*?\*/", "", OURS.read_text(), flags=re.DOTALL)
PROTOTYPES = {
    name: line for line, name in re.findall(r"^(\w[\w *]*?\b(nccl\w+)\([^;#]*;)", TEXT, re.MULTILINE)
}


def exports(library):
    return set(re.findall(r" [A-Z] (\w+)$", run("nm", "-D", "--defined-only", library).stdout, re.MULTILINE))


def version_of(header):
    return int(re.search(r"define NCCL_VERSION_CODE (\d+)", header.read_text())[1])


def nccl_folder():
    """The prefix of NCCL's wheel beside PyTorch, or else of an installed NCCL that is new enough."""
    for prefix in (*TORCH.glob("lib/*/site-packages/nvidia/nccl"), Path("/usr/local/cuda"), Path("/usr")):
        header = prefix / "include/nccl.h"
        if header.exists() and version_of(header) // 100 >= version_of(OURS) // 100:
            return prefix
    raise Skip(f"neither {TORCH} nor the system has an NCCL as new as this interface")


def output_of(header, body):
    """NCCL's header needs only two of CUDA's types."""
    with tempfile.TemporaryDirectory() as folder:
        types = "typedef struct CUstream_st *cudaStream_t;\ntypedef struct CUevent_st *cudaEvent_t;\n"
        Path(folder, "cuda_runtime.h").write_text(types)
        Path(folder, "cuda_fp16.h").touch()
        source = Path(folder, "probe.c")
        source.write_text(
            f'#include <stdbool.h>\n#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\n{body}'
        )
        run("cc", "-I", folder, source, "-o", source.with_suffix(""))
        return run(source.with_suffix("")).stdout


def comm_properties(prefix):
    """They are declared among the device API's C++, so this cuts them out."""
    text = (prefix / "include/nccl_device/host.h").read_text()
    struct = re.search(r"typedef struct ncclCommProperties \{.*?\n  \}\n", text, re.DOTALL)[0]
    return "typedef int ncclGinType_t, ncclGinConnectionType_t;\n" + struct


def test_it_exports_each_call_and_its_profiling_name_and_replaces_libnccl():
    profiling_names = {"p" + name for name in PROTOTYPES if name != "ncclResetDebugInitInternal"}
    assert len(PROTOTYPES) > 50 and exports(LIBRARY) == set(PROTOTYPES) | profiling_names
    dynamic = run("readelf", "-d", LIBRARY).stdout
    assert set(re.findall(r"NEEDED.*\[lib(\w+)", dynamic)) <= {"ferry", "c", "dl", "pthread"}
    ask = "import ctypes; n = ctypes.CDLL('libnccl.so.2'); print(n.ncclGetVersion(None))"
    done = run(sys.executable, "-c", ask, LD_PRELOAD=str(LIBRARY), NCCL_DEBUG="WARN")
    assert "+ferry" in done.stdout and done.stdout.endswith("4\n") and "version is NULL" in done.stderr


def test_a_process_has_one_ferry_whichever_library_comes_first():
    """An error that the NCCL library raises is then Ferry's last error too."""
    ferry = BUILD / "src/libferry.so"
    ask = """
import ctypes, sys
loaded = {"nccl" in path.rpartition("/")[2]: ctypes.CDLL(path) for path in sys.argv[1:]}
nccl, ferry = loaded[True], loaded[False]
nccl.ncclGetVersion(None)
ferry.ferry_last_error.restype = ctypes.c_char_p
print(ferry.ferry_last_error())
"""
    for order, preloaded in (((LIBRARY, ferry), ""), ((ferry, LIBRARY), ""), ((ferry, LIBRARY), LIBRARY)):
        assert "version is NULL" in run(sys.executable, "-c", ask, *order, LD_PRELOAD=str(preloaded)).stdout


def test_the_programs_own_log_callback_stays():
    ask = """
import ctypes, sys
ferry, nccl = map(ctypes.CDLL, sys.argv[1:])
show = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)(lambda *line: print(line))
ferry.ferry_log_set_callback(1, show, None)
nccl.ncclGetVersion(None)
"""
    assert "version is NULL" in run(sys.executable, "-c", ask, BUILD / "src/libferry.so", LIBRARY).stdout


def test_the_docs_name_every_call():
    page = (SOURCE / "docs/nccl.md").read_text()
    assert [name for name in PROTOTYPES if f"`{name}`" not in page] == []


def test_it_exports_what_nccl_does():
    found = sorted(nccl_folder().glob("lib*/libnccl.so.2")) + sorted(nccl_folder().glob("lib/*/libnccl.so.2"))
    if not found:
        raise Skip("NCCL's library is not beside its header")
    print(f"# compared with NCCL {version_of(nccl_folder() / 'include/nccl.h')}")
    assert exports(LIBRARY) == exports(found[0]), exports(LIBRARY) ^ exports(found[0])


def test_the_constants_and_layouts_are_nccls():
    names = re.findall(r"\w+", " ".join(re.findall(r"enum \{(.*?)\}", TEXT, re.DOTALL)))
    names += ["NCCL_CONFIG_UNDEF_INT", "NCCL_SPLIT_NOCOLOR", "NCCL_SHRINK_ABORT", "NCCL_WIN_COLL_SYMMETRIC"]
    names += ["NCCL_SUSPEND_MEM", "NCCL_WIN_DEFAULT", "NCCL_VERSION_CODE / 100"]
    names += [f"sizeof({name})" for name in ("ncclUniqueId", "ncclResult_t", "ncclRedOp_t", "ncclDataType_t")]
    initializers = {
        "ncclConfig_t": "NCCL_CONFIG_INITIALIZER",
        "ncclCollConfig_t": "NCCL_COLLCONFIG_INITIALIZER",
        "ncclSimInfo_t": "NCCL_SIM_INFO_INITIALIZER",
        "ncclEncryptionConfig_t": "NCCL_ENCRYPTION_CONFIG_INITIALIZER",
        "ncclCommProperties_t": "NCCL_COMM_PROPERTIES_INITIALIZER",
        "ncclWaitSignalDesc_t": "{0}",
    }
    for struct, initializer in initializers.items():
        fields = re.search(r"struct \{([^{]*)\} " + struct, TEXT)[1]
        names += [f"sizeof({struct})"] + [
            f"offsetof({struct}, {name})" for name in re.findall(r"(\w+)[,;[]", fields)
        ]
        names += [
            f"({struct}){initializer}.{name}"
            for name in re.findall(r"(\w+)[,;]", fields)
            if name != "version"
        ]
    lines = "".join(f'printf("{name} %ld\\n", (long)({name}));\n' for name in names)
    body = f"int main(void) {{\n{lines}}}"
    theirs = output_of(nccl_folder() / "include/nccl.h", comm_properties(nccl_folder()) + body)
    assert len(names) > 170 and output_of(OURS, body) == theirs


def test_the_prototypes_are_nccls():
    header = nccl_folder() / "include/nccl.h"
    theirs = set(re.findall(r"^\w[\w *]*?\b(nccl\w+)\(", header.read_text(), re.MULTILINE))
    assert "ncclAllReduce" in theirs and theirs <= set(PROTOTYPES), theirs - set(PROTOTYPES)
    output_of(header, "\n".join([*(PROTOTYPES[name] for name in sorted(theirs)), "int main(void) {}"]))


def test_the_newest_pytorch_imports_with_all_symbols_bound():
    ask = "import ctypes, torch; print(torch.__version__); ctypes.CDLL(None).ncclGetVersion(None)"
    done = run(python_of(TORCH), "-c", ask, LD_PRELOAD=str(LIBRARY), LD_BIND_NOW="1", NCCL_DEBUG="WARN")
    assert "+ferry" in done.stdout, done.stdout
    print("# PyTorch", re.search(r"^\d.*", done.stdout, re.MULTILINE)[0])
    # PyTorch may map NCCL too, and that would supply what is missing here.
    library = next(TORCH.glob("lib/*/site-packages/torch/lib/libtorch_cuda.so"))
    imports = set(re.findall(r" U (nccl\w+)", run("nm", "-D", "--undefined-only", library).stdout))
    assert "ncclCommAbort" in imports and imports <= exports(LIBRARY), imports - exports(LIBRARY)


main(globals())
