"""Runs a program on Ferry's NCCL library, and under a private MPS daemon if its ranks must share a GPU."""

import argparse
import hashlib
import os
import re
import zipfile
from pathlib import Path
from typing import NoReturn

import command
import gpus
import launchers
import mps

LIBRARY = "libferry-nccl.so"


def find_library() -> Path:
    """The build lists where it lies from this program's folder, once installed and before."""
    archive = Path(__file__).parent
    built, programs, installed = zipfile.Path(archive, "folders.txt").read_text().splitlines()
    folders = (built, os.path.relpath(installed, programs))
    candidates = [(archive.resolve().parent / folder / LIBRARY).resolve() for folder in folders]
    for path in candidates:
        if path.exists():
            return path
    raise command.Failure(f"there is no {candidates[-1]}; ferry-run must stay where it was installed")


def preload(library: Path, variables: dict[str, str]) -> list[str]:
    """Returns the names of the variables that it has set."""
    if ":" in str(library):
        raise command.Failure(f'the loader cannot preload "{library}", since the path has a colon')
    # A blank separates the entries of LD_PRELOAD, but not those of LD_LIBRARY_PATH.
    entries = {"LD_PRELOAD": str(library)}
    if " " in str(library):
        entries = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    for name, entry in entries.items():
        others = [other for other in variables.get(name, "").split(":") if other not in ("", entry)]
        # It goes ahead of any other NCCL, but a sanitizer's library has to be first.
        others.insert(1 if others and re.search(r"[at]san[^/]*\.so", others[0]) else 0, entry)
        variables[name] = ":".join(others)
    return list(entries)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="ferry-run",
        usage="ferry-run [--mps auto|yes|no] COMMAND [ARGUMENT...]",
        description=__doc__,
        epilog="Put it before torchrun or mpirun, or let any launcher start it for each rank.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--mps",
        choices=("auto", "yes", "no"),
        default="auto",
        help="auto, the default, starts MPS if the launcher puts more ranks on this node than it has GPUs",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.words[:1] == ["--"]:
        del arguments.words[0]
    if not arguments.words:
        parser.error("the command is missing")
    return arguments


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def main() -> NoReturn:
    arguments = parse()
    variables = dict(os.environ)
    words = launchers.exporting(preload(find_library(), variables), arguments.words, variables)
    around = launchers.ranks_around(variables)
    within = launchers.ranks_within(arguments.words, variables)
    ranks = around * within
    if arguments.mps == "no" or (arguments.mps == "auto" and ranks < 2):
        command.become(words, variables)
    found = gpus.visible()
    if arguments.mps == "auto" and not 0 < len(found) < ranks:
        command.become(words, variables)
    may_differ = arguments.mps == "auto" and around > 1 and "CUDA_VISIBLE_DEVICES" in variables
    if may_differ and gpus.suffice(digest(launchers.launch_id(variables)), found, around, within):
        command.become(words, variables)
    if arguments.mps == "auto" and not mps.is_installed():
        command.warn(f"{ranks} ranks will take turns on {len(found)} GPU(s), which is slow: {mps.MISSING}")
        command.become(words, variables)
    mps.run(words, variables, name=digest(f"{launchers.job_id(variables)} {found}") if around > 1 else None)


if __name__ == "__main__":
    command.main(main)
