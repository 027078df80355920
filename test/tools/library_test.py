"""ferry-info, and the library's files and headers."""

import os
import re
import shutil
from collections import Counter

from programs import BENCH, BUILD, INFO, SOURCE, Skip, info, main, run

LIBRARY = BUILD / "src/libferry.so"
ARCHIVE = BUILD / "src/libferry.a"
HEADERS = SOURCE / "include/ferry"


HOST_HEADERS = (
    "ferry.h",
    "stream.h",
    "team.h",
    "collective.h",
    "ep.h",
    "observe.h",
    "interrupt.h",
    "suspend.h",
    "team_extension.h",
    "detail/platform_cpu.h",
)


def compile_alone(header, c, cpp, *options):
    for compiler in ((c, "-x", "c", "-std=c11"), (cpp, "-x", "c++", "-std=c++11")):
        run(*compiler, *options, "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", header)


def test_info_shows_transports_and_settings_in_both_forms():
    variables = {"FERRY_FIFO_SIZE": "4K", "FERRY_SECRET": "hunter2", "FERRY_ADDRESS": 'a"\\b:1'}
    found = info(**variables)
    transports = {entry["name"]: entry for entry in found["transports"]}
    settings = {entry["name"]: entry["value"] for entry in found["settings"]}
    assert transports["shm"]["usable"]
    assert transports["cuda_ipc"]["usable"] == bool(found["gpus"]) != bool(transports["cuda_ipc"]["reason"])
    assert (settings["FERRY_FIFO_SIZE"], settings["FERRY_ADDRESS"]) == ("4096", 'a"\\b:1')
    assert "lo" in [nic["name"] for nic in found["nics"]]
    text = run(INFO, **variables).stdout
    assert all(word in text for word in (found["version"], "GPUs", "NICs", "NUMA nodes", "usable", *settings))
    assert "hunter2" not in text + str(found)


def test_info_counts_the_cpus_and_memory_of_the_numa_nodes():
    nodes = info()["numa_nodes"]
    if not os.path.exists("/sys/devices/system/node/node0"):
        raise Skip("the kernel has no NUMA nodes")
    assert sum(node["cpus"] for node in nodes) >= len(os.sched_getaffinity(0))
    assert sum(node["memory_bytes"] for node in nodes) > 1 << 28


def test_info_lists_libfabrics_providers_with_their_reasons():
    found = info(FERRY_SOCKET_IFNAME="lo", FI_PROVIDER="tcp")
    providers = {entry["name"]: entry for entry in found["providers"]}
    if "tcp" not in providers:
        raise Skip("there is no libfabric with its tcp provider")
    assert [name for name, entry in providers.items() if entry["usable"]] == ["tcp"]
    assert " on lo" in providers["tcp"]["detail"]
    assert all(f"provider {name}: " in entry["reason"] for name, entry in providers.items() if name != "tcp")
    assert "no provider for FI_PROVIDER=pigeon" in run(INFO, FI_PROVIDER="pigeon").stdout


def test_info_names_a_wrong_flag_or_setting():
    assert "allowed: --json" in run(INFO, "--jsn", status=2).stderr
    assert "FERRY_LOG" in run(INFO, status=2, FERRY_LOG="loud").stderr
    assert "the nearest is FERRY_FIFO_SIZE" in run(INFO, FERRY_FIFO_SIZ="8").stderr


def test_the_library_exports_its_headers_and_nothing_else():
    text = "".join((HEADERS / name).read_text() for name in HOST_HEADERS)
    declared = set(re.findall(r"^(?!FERRY_FN|typedef)\w[\w *]*?\b(ferry_\w+)\(", text, re.MULTILINE))
    exported = set(re.findall(r" T (\w+)@@FERRY_\d", run("nm", "-D", LIBRARY).stdout))
    assert len(declared) > 40 and exported == declared, exported ^ declared
    archived = re.findall(r" [TDB] (\w+)$", run("nm", ARCHIVE).stdout, re.MULTILINE)
    assert [name for name in archived if not name.startswith(("ferry_", "__"))] == []


def test_the_private_symbols_are_named_for_this_release_and_all_used():
    private = re.findall(r" \w (\w+)@@FERRY_PRIVATE_(\S+)", run("nm", "-D", LIBRARY).stdout)
    assert {version for _, version in private} == {info()["version"]}
    imports = run("nm", "-D", BENCH, BUILD / "src/nccl/libferry-nccl.so").stdout
    assert [name for name, _ in private if f" {name}@" not in imports] == []


def test_the_library_needs_no_mpi_or_cuda_and_cannot_end_the_process():
    needed = re.findall(r"NEEDED.*\[lib(\w+)", run("readelf", "-d", LIBRARY).stdout)
    assert "c" in needed and set(needed) <= {"c", "dl", "pthread", "asan", "ubsan", "tsan"}
    imported = set(re.findall(r" U (\w+)", run("nm", "-D", LIBRARY).stdout))
    assert not imported & {"exit", "abort", "__assert_fail", "signal", "raise"}
    archived = run("nm", "-A", ARCHIVE).stdout
    # That one ends only the child in which it has tried a library.
    assert set(re.findall(r"(\w+)\.c\.o: +U _exit$", archived, re.MULTILINE)) == {"base_trial_load"}
    # That one puts back the handlers which libfabric's providers replace.
    assert set(re.findall(r"(\w+)\.c\.o: +U sigaction$", archived, re.MULTILINE)) <= {
        "transport_net_ofi_library"
    }


def test_every_process_wide_lock_has_a_fork_handler():
    # A child of a process that has started CUDA is refused the driver, and so never takes these.
    behind_the_driver = re.compile(r"device/(?!registry)|collective/pins")
    holders = [
        path
        for path in SOURCE.glob("src/**/*.c")
        if re.search(r"^( *static )?pthread_(mutex|cond|rwlock)_t \w+", path.read_text(), re.MULTILINE)
        and not behind_the_driver.match(str(path.relative_to(SOURCE / "src")))
    ]
    assert len(holders) > 5
    assert [path for path in holders if not re.search("FERRY_(AT_FORK|IN_FORKED)", path.read_text())] == []


def test_no_new_descriptor_can_take_a_standard_number():
    makers = r"\b(socket|socketpair|accept4?|eventfd|epoll_create1|memfd_create|timerfd_create|pipe2?|open)\("
    for path in SOURCE.glob("src/**/*.c"):
        code = re.sub(r"/\*.*?\*/|\"(\\.|[^\"\n])*\"", "", path.read_text(), flags=re.DOTALL)
        for statement in code.split(";"):
            if path.name != "descriptor.c" and re.search(makers + r"[^)]*CLOEXEC", statement):
                assert re.search("FERRY_(NEW_DESCRIPTOR|CLOSE_ON_FORK)", statement), (path, statement)


def test_no_struct_tag_is_defined_twice():
    """C allows it in different files, but a debugger and a reader then take one for the other."""
    paths = [path for folder in ("src", "include") for path in (SOURCE / folder).rglob("*")]
    code = "".join(path.read_text() for path in paths if path.suffix in (".c", ".h", ".cu"))
    tags = Counter(re.findall(r"\b(?:struct|union) (?:__attribute__\S+ )?(ferry_\w+) \{", code))
    assert len(tags) > 200
    repeated = [tag for tag, count in tags.items() if count > 1]
    assert not repeated, repeated


def test_only_driver_calls_of_cuda_12_0_are_asked_for():
    versions = re.findall(r"X\(\w+, (\d+)\)", (SOURCE / "src/device/driver.h").read_text())
    assert versions and max(map(int, versions)) <= 12000


def test_each_header_compiles_alone_as_c_and_cpp():
    if not shutil.which("c++"):
        raise Skip("there is no C++ compiler")
    for header in set(HEADERS.glob("*.h")) - {HEADERS / "mpi.h"}:
        compile_alone(header, "cc", "c++")


def test_the_mpi_adaptor_compiles_alone_as_c_and_cpp():
    if not (shutil.which("mpicc") and shutil.which("mpicxx") and shutil.which("c++")):
        raise Skip("there is no mpicc or mpicxx")
    # Open MPI's old C++ bindings draw warnings of their own.
    compile_alone(HEADERS / "mpi.h", "mpicc", "mpicxx", "-DOMPI_SKIP_MPICXX")


def test_folders_depend_one_way():
    order = ["base", "device", "transport", "proxy", "core"]
    for place, folder in enumerate(order):
        for path in (SOURCE / "src" / folder).rglob("*.[ch]"):
            assert set(re.findall(r'#include "(\w+)/', path.read_text())) <= set(order[: place + 1]), path


def test_the_collectives_and_nccl_stand_on_the_public_api_base_and_device():
    for folder in ("collective", "ep", "nccl"):
        for path in (SOURCE / "src" / folder).rglob("*.[ch]*"):
            assert set(re.findall(r'#include "([\w.]+)/', path.read_text())) <= {"base", "device", folder}, (
                path
            )
    archived = run("nm", "-A", ARCHIVE).stdout
    below = set(re.findall(r":(?:core|proxy|transport)_\w+\.c\.o:\w* +[TDBR] (\w+)", archived))
    private = below - set(re.findall(r" T (\w+)@@FERRY_\d", run("nm", "-D", LIBRARY).stdout))
    used = re.findall(r":(?:collective|ep)_\w+\.c\.o: +U (\w+)", archived)
    used += re.findall(r" U (\w+)", run("nm", BUILD / "src/nccl/libnccl-layer.a").stdout)
    assert len(private) > 200 and {"ferry_team_create_sized", "ferry_comm_abort"} <= set(used)
    assert not private.intersection(used), private.intersection(used)


def test_the_parts_of_the_core_depend_one_way():
    order = ["bootstrap", "state", "connection", "staging", "region", "channel", "team", "observe", "comm"]
    core = SOURCE / "src/core"
    assert {path.name for path in core.iterdir() if path.is_dir()} == set(order)
    for place, part in enumerate(order):
        for path in (core / part).iterdir():
            assert set(re.findall(r'#include "core/(\w+)/', path.read_text())) <= set(order[: place + 1]), (
                path
            )
    # A public header declares calls of every part, so the includes alone prove too little.
    symbols = re.findall(r":core_([a-z]+)_\w+\.c\.o:\w* +([TU]) (\w+)", run("nm", "-A", ARCHIVE).stdout)
    homes = {name: order.index(part) for part, kind, name in symbols if kind == "T"}
    assert len(homes) > 200
    assert [(part, name) for part, _, name in symbols if homes.get(name, 0) > order.index(part)] == []


def test_the_folders_of_bench_depend_one_way():
    families = ("allreduce", "bandwidth", "bare", "fifo", "latency", "moe", "put", "setup", "signal")
    uses = {family: {"options", "common"} for family in families}
    uses |= {"options": set(), "common": {"options"}, "compare": {"allreduce"}}
    uses["bare"].add("put")
    bench = SOURCE / "bench"
    assert {path.name for path in bench.iterdir()} == {*uses, "main.c", "meson.build"}
    for folder, allowed in uses.items():
        for path in (bench / folder).rglob("*"):
            if path.suffix in (".c", ".cu", ".h"):
                assert set(re.findall(r'#include "bench/(\w+)', path.read_text())) <= {folder, *allowed}, path


main(globals())
