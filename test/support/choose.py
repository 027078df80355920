"""choose.py BUILD_FOLDER VARIANT LIST: prints the names of the tests that the list does not leave out."""

import json
import sys
from pathlib import Path

folder, variant, listing = sys.argv[1:]
left_out = Path(listing).read_text().splitlines()
for test in json.loads(Path(folder, "meson-info/intro-tests.json").read_text()):
    if f"{variant}: {test['name']}" in left_out:
        print(f"left out  {variant}: {test['name']}", file=sys.stderr)
    else:
        print(test["name"])
