"""no_cuda.py OUTPUT HEADER...: writes the GPU calls of a build without CUDA, from their prototypes.

No GPU opens in such a build, so most of them are only there to be linked.
"""

import re
import sys
from pathlib import Path

PROTOTYPE = re.compile(r"^(\w[\w ]*) (ferry_\w+)(\([^;{]*\));", re.MULTILINE)
REFUSE = 'return ferry_fail(FERRY_ERR_UNSUPPORTED, "Ferry was built without CUDA");'
BODY_BY_TYPE = {"int": REFUSE, "void": ""}
BODY_BY_NAME = {
    "ferry_gpu_count": "if (count) *count = 0;\n" + REFUSE,
    "ferry_gpu_current": "return FERRY_NONE;",
    "ferry_gpu_check": "return FERRY_OK;",
}
PUBLIC = """
int ferry_gpu_count(int *count);
int ferry_gpu_query_sized(int gpu, ferry_gpu_info *info, size_t size);
"""


def main(output: str, *headers: str) -> None:
    lines = [f'#include "device/{Path(header).name}"' for header in headers]
    lines += ['#include "base/status.h"', '#pragma GCC diagnostic ignored "-Wunused-parameter"']
    for result, name, parameters in PROTOTYPE.findall(PUBLIC + "".join(Path(h).read_text() for h in headers)):
        body = BODY_BY_NAME.get(name, BODY_BY_TYPE.get(result, f"return ({result}){{0}};"))
        lines.append(f"{result} {name}{parameters}\n{{\n{body}\n}}")
    Path(output).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
