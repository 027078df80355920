"""Prints the names of a build's tests that tools/test should run."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parents[1]


def may_have_case(test: dict[str, Any], pattern: str) -> bool:
    """The names of a program's cases stand in its executable, or in its script."""
    files = [Path(word) for word in test["cmd"] if "/" in word and Path(word).is_file()]
    own = [path for path in files if not path.name.startswith("python")]
    return any(pattern.encode() in path.read_bytes() and takes_pattern(path) for path in own)


def takes_pattern(path: Path) -> bool:
    return path.name.endswith("_test.py") or b"TEST_PATTERN" in path.read_bytes()


def can_be_emulated(test: dict[str, Any], folder: Path) -> bool:
    """A script would run the build's programs without the emulator."""
    return Path(test["cmd"][0]).is_relative_to(folder.resolve()) and "ferry:gpu" not in test["suite"]


def files_of(test: dict[str, Any], folder: Path) -> list[str]:
    targets = json.loads((folder / "meson-info/intro-targets.json").read_text())
    paths = [Path(target["filename"][0]) for target in targets if target["id"] in test["depends"]]
    return [str(path.relative_to(folder.resolve())) for path in paths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("variant")
    parser.add_argument("--quick", action="store_true", help="leave out those in thorough.txt")
    parser.add_argument("--named", default="", help="only those whose names contain this")
    parser.add_argument("--with-case", help="only those that may have a case whose name contains this")
    parser.add_argument("--targets", action="store_true", help="print what Ninja must build for them instead")
    arguments = parser.parse_args()
    left_out = (TESTS / "thorough.txt").read_text().splitlines() if arguments.quick else []
    fast = (TESTS / "fast.txt").read_text().splitlines()
    for test in json.loads((arguments.folder / "meson-info/intro-tests.json").read_text()):
        name = test["name"]
        if arguments.named not in name or (arguments.variant in ("fast", "aarch64") and name not in fast):
            continue
        if arguments.variant == "aarch64" and not can_be_emulated(test, arguments.folder):
            continue
        if arguments.with_case and not may_have_case(test, arguments.with_case):
            continue
        if f"{arguments.variant}: {name}" in left_out:
            print(f"left out  {arguments.variant}: {name}", file=sys.stderr)
        else:
            print("\n".join(files_of(test, arguments.folder)) if arguments.targets else name)


if __name__ == "__main__":
    main()
