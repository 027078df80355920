"""No test machine can run the multimem instructions, so these look for them in the machine code."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from programs import BUILD, SOURCE, Skip, main, run

FATBIN = BUILD / "src/collective/collective.fatbin"

INTEGERS = {f"{op}.{bits}" for op in ("ADD", "MIN", "MAX") for bits in ("32", "S32", "64", "S64")} - {
    "ADD.S64"
}
HALVES = {f"{op}.{kind}x8" for op in ("MIN", "MAX") for kind in ("F16", "BF16")}
EVERYWHERE = INTEGERS | HALVES | {"ADD.F32x4", "ADD.F64"}
# The two architectures spell "accumulates in f32" differently.
LOADS = {
    "sm_90": EVERYWHERE | {"F32ADD.F16x8", "F32ADD.BF16x8"},
    "sm_100a": EVERYWHERE
    | {"HPADD.F16x8", "HPADD.BF16x8"}
    | {f"{op}.{kind}x16" for op in ("MIN", "MAX") for kind in ("E4M3", "E5M2")},
}

# A kernel that waits may take over a put to a multicast address.
TAKEOVER = {"st u64", "st b32", "red and.b32", "red or.b32"}
USER_KERNEL = """
#include <ferry/device.h>
__global__ void use(ferry_team_port team)
{
    ferry_vector value;
    ferry_team_load_reduce(&team, 0, FERRY_F32, FERRY_SUM, &value);
    ferry_team_store(&team, 16, value);
    ferry_team_reduce(&team, 32, FERRY_BF16, FERRY_SUM, value);
    ferry_team_reduce(&team, 48, FERRY_I64, FERRY_MIN, value);
    ferry_team_barrier(&team, ferry_block(), 0);
}
"""
SWITCH_KERNEL = """
#include "collective/algorithms/platform.h"
__global__ void use(arithmetic how, places to, places from, uint64_t bytes)
{
    WITH_TYPE(how.type, reduce_in_switch<TYPE>(how, to, from, bytes))
}
"""


def need_tools():
    if not FATBIN.exists():
        raise Skip("this build has no CUDA")
    if not all(map(shutil.which, ("nvcc", "cuobjdump", "nvdisasm"))):
        raise Skip("nvcc, cuobjdump or nvdisasm is not installed")
    if "compute_100" not in run("nvcc", "--list-gpu-arch").stdout:
        raise Skip("nvcc is older than CUDA 12.8, and knows no sm_100a")


def disassemble(cubin):
    return run("nvdisasm", "--print-code", "--no-dataflow", cubin).stdout


def loads_in(code):
    return set(re.findall(r"LDGMC\.E\.(\w+\.\w+)", code))


def test_the_allreduce_reduces_in_the_switch_for_each_type_that_can():
    need_tools()
    if "sm_90" not in run("cuobjdump", "--list-elf", FATBIN).stdout:
        raise Skip("this build has no kernels for sm_90")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cuobjdump", "-xelf", "all", FATBIN], cwd=folder, check=True, capture_output=True)
        (for_hopper,) = Path(folder).glob("*sm_90.cubin")
        assert loads_in(disassemble(for_hopper)) == LOADS["sm_90"]
        for cubin in Path(folder).glob("*sm_100a.cubin"):
            assert loads_in(disassemble(cubin)) == LOADS["sm_100a"]
    # To the hardware, multimem.st is an ordinary store.
    assert stores_in(run("cuobjdump", "-ptx", FATBIN).stdout) == {"st v4.f32"} | TAKEOVER


def test_the_switchs_loops_have_the_fp8_forms_on_sm_100a():
    """A build for Hopper alone has no such machine code, so this compiles just those loops."""
    need_tools()
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "loops.cu"), Path(folder, "loops.cubin")
        source.write_text(SWITCH_KERNEL)
        folders = [f"-I{SOURCE / name}" for name in ("include", "src")]
        run("nvcc", *folders, "-arch=sm_100a", "-cubin", source, "-o", cubin)
        assert loads_in(disassemble(cubin)) == LOADS["sm_100a"]


def stores_in(ptx):
    return {" ".join(form) for form in re.findall(r"multimem\.(st|red)\.relaxed\.sys\.global\.([\w.]+)", ptx)}


def test_a_teams_kernel_calls_are_multimem_instructions():
    need_tools()
    with tempfile.TemporaryDirectory() as folder:
        source, ptx, cubin = (Path(folder) / f"use.{suffix}" for suffix in ("cu", "ptx", "cubin"))
        source.write_text(USER_KERNEL)
        for architecture in LOADS:
            run("nvcc", f"-I{SOURCE / 'include'}", f"-arch={architecture}", "-ptx", source, "-o", ptx)
            run("nvcc", f"-arch={architecture}", "-cubin", ptx, "-o", cubin)
            assert loads_in(disassemble(cubin)) == {"ADD.F32x4"}, architecture
            assert stores_in(ptx.read_text()) == {"st v4.f32", "red add.v4.bf16x2", "red min.s64"} | TAKEOVER


def test_on_ampere_they_are_loops():
    need_tools()
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "use.cu"), Path(folder, "use.cubin")
        source.write_text(USER_KERNEL)
        run("nvcc", f"-I{SOURCE / 'include'}", "-arch=sm_80", "-cubin", source, "-o", cubin)
        code = disassemble(cubin)
    assert "LDG" in code and not loads_in(code)


def ptx_of(source, architecture):
    if not shutil.which("nvcc"):
        raise Skip("nvcc is not installed")
    with tempfile.TemporaryDirectory() as folder:
        path, ptx = Path(folder, "use.cu"), Path(folder, "use.ptx")
        path.write_text(source)
        folders = [f"-I{SOURCE / name}" for name in ("include", "src")]
        run("nvcc", *folders, f"-arch={architecture}", "-ptx", path, "-o", ptx)
        return ptx.read_text()


def test_the_copy_kernel_has_its_multicast_form_only_with_the_instructions():
    """A newer GPU runs the PTX of sm_80, and the library goes by whether it finds the kernel there."""
    for architecture in ("sm_80", "sm_90"):
        ptx = ptx_of('#include "device/copy_kernel.cu"', architecture)
        assert (".entry ferry_copy_multicast" in ptx) == bool(stores_in(ptx)), architecture


def test_a_barrier_for_ampere_orders_its_stores_with_other_members_multicast_accesses():
    assert "fence.proxy.alias" in ptx_of(USER_KERNEL, "sm_80")


main(globals())
