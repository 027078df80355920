"""Installs Ferry as a user would, from a tarball or a git URL, and builds a project against it."""

import functools
import shutil
import sys
import tempfile
from pathlib import Path

from programs import SOURCE, Skip, main, run
from reports import mpirun
from tree import QUICK, commit_copy

FEATURES = ("cuda", "mpi", "verbs", "libfabric")
EXAMPLE = ("ping_pong.c", "example.h")

work = tempfile.TemporaryDirectory(prefix="ferry-packaging-")
WORK = Path(work.name)


def need(program):
    if not shutil.which(program):
        raise Skip(f"{program} is not installed")


@functools.cache
def repository():
    return commit_copy(WORK / "repository")


@functools.cache
def installed():
    """The prefix of a tarball that was installed, after which its sources and build were deleted."""
    options = (*QUICK, "-Dtests=false", *(f"-D{name}=disabled" for name in FEATURES))
    dist, unpacked, prefix = WORK / "dist", WORK / "unpacked", WORK / "prefix"
    run("meson", "setup", dist, repository(), *options)
    run("meson", "dist", "-C", dist, "--no-tests", "--formats", "gztar")
    shutil.unpack_archive(next(dist.glob("meson-dist/ferry-*.tar.gz")), unpacked)
    run("meson", "setup", unpacked / "build", next(unpacked.glob("ferry-*")), f"--prefix={prefix}", *options)
    run("meson", "install", "-C", unpacked / "build")
    shutil.rmtree(unpacked)
    return prefix


def project(name):
    folder = WORK / name
    shutil.copytree(Path(__file__).with_name("consumer"), folder)
    for file in EXAMPLE:
        shutil.copy(SOURCE / "examples" / file, folder)
    return folder


def run_example(program, **variables):
    assert run(*mpirun(2), program, **variables).stdout.count("right") == 2


def test_pkg_config_finds_it_and_needs_no_other_package():
    folder, files = project("by pkg-config"), next(installed().rglob("pkgconfig"))
    for how, before, after in (("--shared", (), ()), ("--static", ("-Wl,-Bstatic",), ("-Wl,-Bdynamic",))):
        flags = run(
            "pkg-config", how, "--cflags", "--libs", "ferry", PKG_CONFIG_LIBDIR=str(files)
        ).stdout.split()
        flags = [
            word for flag in flags for word in ((*before, flag, *after) if flag == "-lferry" else (flag,))
        ]
        run("cc", folder / EXAMPLE[0], *flags, "-o", folder / "program")
        run_example(folder / "program", **({} if before else {"LD_LIBRARY_PATH": str(files.parent)}))


def test_cmake_finds_it_even_when_it_has_moved():
    need("cmake")
    folder, moved = project("by cmake"), shutil.copytree(installed(), WORK / "moved here", symlinks=True)
    configure = ("cmake", "-G", "Ninja", "-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={moved}")
    run(*configure, "-DWANTED=0.1")
    commands = run("cmake", "--build", folder / "build", "--verbose").stdout
    assert str(moved / "include") in commands and str(installed()) not in commands
    run_example(folder / "build/ping_pong")
    run_example(folder / "build/ping_pong_static")
    assert "99" in run(*configure, "-DWANTED=99", status=1).stderr


def test_the_installed_programs_find_their_library():
    programs = installed() / "bin"
    assert "shm" in run(programs / "ferry-info").stdout
    run(*mpirun(2), programs / "ferry-check")
    run(programs / "ferry-bench", "latency", "--iters", "2", "--max-bytes", "8")
    assert "REPORT" in run(programs / "ferry-plot", "--help").stdout
    ask = "import ctypes; ctypes.CDLL('libnccl.so.2').ncclGetVersion(None)"
    assert "+ferry" in run(programs / "ferry-run", sys.executable, "-c", ask, NCCL_DEBUG="WARN").stdout
    assert next(installed().rglob("ferry/libnccl.so.2")).resolve(strict=True).name == "libferry-nccl.so"


def test_a_moved_prefix_uses_its_own_library():
    moved = shutil.copytree(installed(), WORK / "moved", symlinks=True)
    for path in (moved / "bin/ferry-bench", next(moved.rglob("libferry-nccl.so"))):
        assert f"libferry.so.1 => {moved}/" in run("ldd", path).stdout


def test_the_nccl_library_loads_through_a_link_from_another_folder():
    link = WORK / "libnccl.so.2"
    link.symlink_to(next(installed().rglob("libferry-nccl.so")))
    assert f"libferry.so.1 => {installed()}/" in run("ldd", link).stdout


def test_a_git_url_serves_as_a_meson_subproject():
    folder = project("by meson")
    (folder / "subprojects").mkdir()
    wrap = (
        f"[wrap-git]\nurl = {repository().as_uri()}\nrevision = HEAD\n[provide]\ndependency_names = ferry\n"
    )
    (folder / "subprojects/ferry.wrap").write_text(wrap)
    options = (f"-Dferry:{name}=disabled" for name in (*FEATURES, "ucx"))
    run("meson", "setup", folder / "build", folder, "--force-fallback-for=ferry", *QUICK, *options)
    run("meson", "compile", "-C", folder / "build")
    run_example(folder / "build/ping_pong")
    assert not list(folder.glob("build/**/ferry-bench"))


with work:
    main(globals())
