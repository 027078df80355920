"""The releases of Triton whose internals this package knows."""

import re
import warnings

import triton

_KNOWN = "Triton 3.6 to 3.9"
_release = [int(number) for number in re.findall(r"\d+", triton.__version__)[:2]]

if _release < [3, 6]:
    raise ImportError(f"ferry.triton needs Triton 3.6 or later, not {triton.__version__}")
if _release > [3, 9]:  # no check here could see that it moves a load ahead of a wait
    warnings.warn(
        f"ferry.triton's ordering has been tested with {_KNOWN}, not {triton.__version__}",
        RuntimeWarning,
        stacklevel=1,
    )


def changed(what: object) -> str:
    """Returns the message for internals that are not as expected."""
    return f"ferry.triton relies on internals of {_KNOWN}, which differ in {triton.__version__}: {what}"
