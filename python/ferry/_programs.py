"""The entry points of a wheel's programs, which lie in the package beside their library."""

import os
import runpy
import signal
import sys
from functools import partial
from typing import NoReturn

FOLDER = os.path.join(os.path.dirname(__file__), "bin")


def _become(name: str) -> NoReturn:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(os.path.join(FOLDER, name), sys.argv)


def _interpret(name: str) -> None:
    """With this interpreter, whose environment has their requirements."""
    runpy.run_path(os.path.join(FOLDER, name), run_name="__main__")


bench = partial(_become, "ferry-bench")
check = partial(_become, "ferry-check")
info = partial(_become, "ferry-info")
plot = partial(_interpret, "ferry-plot")
run = partial(_interpret, "ferry-run")
