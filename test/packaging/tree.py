"""A git repository of the tree under test, for the tests that install Ferry as a user would."""

import os
import shutil
from pathlib import Path

from programs import SOURCE, Skip, run

# What is tested is the packaging, so the library is built in the quickest way.
QUICK = ("-Doptimization=0", "-Ddebug=false")

# Meson puts the build's own library there, and the loader would prefer it to the installed one.
os.environ.pop("LD_LIBRARY_PATH", None)


def commit_copy(folder: Path) -> Path:
    """The tree as it is now, committed or not."""
    if not shutil.which("git"):
        raise Skip("git is not installed")
    ignored = [line.strip("/") for line in (SOURCE / ".gitignore").read_text().split()]
    shutil.copytree(SOURCE, folder, ignore=shutil.ignore_patterns(".git", *ignored))
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    run(*git, "init", "-q")
    run(*git, "add", "-A")
    run(*git, "commit", "-q", "--no-verify", "-m", "The tree under test")
    return folder
