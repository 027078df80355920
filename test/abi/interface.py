"""Extracts the library's ABI, on which programs built earlier rely, and compares it with the record.

After an addition to the API, bring the record up to date with: python3 test/abi/interface.py BUILD_FOLDER
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
INCLUDE = HERE.parents[1] / "include"
CALLS, CONSTANTS = HERE / "libferry.abi", HERE / "constants.txt"

# The structs that are passed with their size.
GROWING = re.compile(r"ferry_(collective|coll_plan|ep_.*_args|.*options|.*_info|.*counters)")

# Only what the headers show, and nothing of the machine or the build.
ABIDW = (
    *("abidw", "--exported-interfaces-only", "--drop-undefined-syms", "--no-show-locs"),
    *(
        "--no-architecture",
        "--no-corpus-path",
        "--no-comp-dir-path",
        "--no-elf-needed",
        "--no-parameter-names",
    ),
    *("--type-id-style", "hash", "--suppressions", HERE / "private.abignore"),
)


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def calls_of(library: Path) -> str:
    """Without the private symbols, which only the same release may use."""
    text = output_of(*ABIDW, library)
    text = re.sub(r" *<elf-symbol [^>]*'FERRY_PRIVATE_[^>]*>\n", "", text)
    text = re.sub(r" *<var-decl [^>]*@FERRY_PRIVATE_[^>]*>\n", "", text)
    return re.sub(r" *<function-decl [^>]*@FERRY_PRIVATE_.*?</function-decl>\n", "", text, flags=re.DOTALL)


def constants() -> set[str]:
    """Most are in no function's type, so libabigail does not see them."""
    headers = sorted(set(INCLUDE.glob("ferry/*.h")) - {INCLUDE / "ferry/mpi.h"})
    text = "".join(path.read_text() for path in (*headers, INCLUDE / "ferry/detail/trigger.h"))
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    names = re.findall(r"^#define (FERRY_\w+) +[\d(]", text, re.MULTILINE)
    for members in re.findall(r"\benum \w* ?{(.*?)}", text, re.DOTALL):
        names += re.findall(r"(?:^|,)\s*(FERRY_\w+)", members)
    prints = "".join(f'printf("{name} %lld\\n", (long long)({name}));\n' for name in names)
    includes = "".join(f'#include "{path}"\n' for path in headers)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "print.c").write_text(f"#include <stdio.h>\n{includes}int main(void) {{\n{prints}}}\n")
        output_of("cc", Path(folder, "print.c"), "-o", Path(folder, "print"))
        return set(output_of(Path(folder, "print")).splitlines())


def compare_calls(recorded: str, calls: str, *options: str) -> str:
    """Empty if they agree."""
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "before.abi"), Path(folder, "after.abi")
        before.write_text(recorded)
        after.write_text(calls)
        done = subprocess.run(("abidiff", *options, before, after), capture_output=True, text=True)
    return f"abidiff ended with {done.returncode}:\n{done.stdout}{done.stderr}" if done.returncode else ""


def without_growth(calls: str) -> str:
    """abidiff can be told to allow new members at the end, but then allows any change beside them."""
    recorded = ElementTree.parse(CALLS).iterfind(".//class-decl[@size-in-bits]")
    sizes = {struct.attrib["name"]: int(struct.attrib["size-in-bits"]) for struct in recorded}
    tree = ElementTree.fromstring(calls)
    for struct in tree.iterfind(".//class-decl[@size-in-bits]"):
        name = struct.attrib["name"]
        if GROWING.fullmatch(name) and int(struct.attrib["size-in-bits"]) > sizes.get(name, sys.maxsize):
            struct.set("size-in-bits", str(sizes[name]))
            for member in struct.findall("data-member"):
                if int(member.attrib["layout-offset-in-bits"]) >= sizes[name]:
                    struct.remove(member)
    return ElementTree.tostring(tree, encoding="unicode")


def without_reserved(calls: str) -> str:
    """New members may take the space that the record has as a struct's last member, `reserved`."""
    starts = {
        struct.attrib["name"]: int(member.attrib["layout-offset-in-bits"])
        for struct in ElementTree.parse(CALLS).iterfind(".//class-decl")
        for member in struct.iterfind("data-member/var-decl[@name='reserved']/..")
    }
    tree = ElementTree.fromstring(calls)
    for struct in tree.iterfind(".//class-decl"):
        for member in struct.findall("data-member"):
            if int(member.attrib["layout-offset-in-bits"]) >= starts.get(struct.attrib["name"], sys.maxsize):
                struct.remove(member)
    return ElementTree.tostring(tree, encoding="unicode")


def breaks(calls: str, values: set[str]) -> str:
    lost = sorted(set(CONSTANTS.read_text().splitlines()) - values)
    recorded = without_reserved(CALLS.read_text())
    changed = compare_calls(recorded, without_reserved(without_growth(calls)), "--no-added-syms")
    return "".join(f"no longer {entry}\n" for entry in lost) + changed


def additions(calls: str, values: set[str]) -> str:
    added = sorted(values - set(CONSTANTS.read_text().splitlines()))
    return "".join(f"new {entry}\n" for entry in added) + compare_calls(CALLS.read_text(), calls)


def soname_of(calls: str) -> str:
    return ElementTree.fromstring(calls).attrib["soname"]


def record(build: Path) -> None:
    calls, values = calls_of(build / "src/libferry.so"), constants()
    if soname_of(calls) == soname_of(CALLS.read_text()) and (broken := breaks(calls, values)):
        sys.exit(f"Not recorded, since it would break programs unless the soname is raised:\n{broken}")
    CALLS.write_text(calls)
    CONSTANTS.write_text("".join(f"{entry}\n" for entry in sorted(values)))


if __name__ == "__main__":
    record(Path(sys.argv[1] if sys.argv[1:] else "build"))
