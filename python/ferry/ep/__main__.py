"""Prints a PYTHONPATH with which `import deep_ep` gives ferry.ep, in every process that inherits it."""

import os
from pathlib import Path

print(os.pathsep.join(filter(None, [str(Path(__file__).parent / "drop_in"), os.environ.get("PYTHONPATH")])))
