"""Runs many cases in one process, since its imports take seconds. triton_test.py reads what this prints."""

import os
import traceback
from collections.abc import Callable, Mapping
from typing import Any


def run_cases(names: Mapping[str, Any], run: Callable[[Any], object] = lambda case: case()) -> None:
    for name, case in list(names.items()):
        if (
            name.startswith("test_")
            and name != os.environ.get("TEST_LEFT_OUT")
            and os.environ.get("TEST_PATTERN", "") in f"{os.environ.get('TEST_PREFIX')}_{name[5:]}"
        ):
            try:
                run(case)
                os.write(1, f"<passed {name}>\n".encode())
            except Exception:
                traceback.print_exc()
