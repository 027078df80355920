"""Compares the transport's declarations of libibverbs with rdma-core's own."""

import re
import tempfile
from pathlib import Path

from programs import SOURCE, main, run

OURS = SOURCE / "src/transport/net/verbs/abi.h"
THEIRS = "infiniband/verbs.h"
TEXT = OURS.read_text()
TYPES = re.compile(r"^((?:struct|union) \w+) \{(.*?)^\};", re.MULTILINE | re.DOTALL)


def output_of(header, body):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text(f'#include <stdio.h>\n#include "{header}"\n{body}')
        run("cc", source, "-o", source.with_suffix(""))
        return run(source.with_suffix("")).stdout.splitlines()


def compare(expressions):
    lines = "".join(f'printf("{text} %ld\\n", (long)({text}));\n' for text in expressions)
    ours, theirs = (output_of(header, f"int main(void) {{\n{lines}}}") for header in (OURS, THEIRS))
    assert ours == theirs, set(ours) ^ set(theirs)


def fields_of(body):
    """Those within a member too, as in wr.rdma.rkey."""
    prefixes, fields = [], []
    for line in reversed(body.splitlines()):
        if closed := re.search(r"\} (\w+);", line):
            prefixes.append(closed[1])
        elif line.endswith("{"):
            prefixes.pop()
        else:
            names = re.findall(r"\(\*(\w+)\)", line) or re.findall(r"(\w+)[,;[]", line)
            fields += [".".join([*prefixes, name]) for name in names if not name.startswith("unused_")]
    return fields


def test_the_constants_are_rdma_cores():
    names = re.findall(r"\bIBV_\w+", TEXT)
    assert len(names) > 50
    compare(names)


def test_the_fields_are_rdma_cores():
    fields = [(name, field) for name, body in TYPES.findall(TEXT) for field in fields_of(body)]
    assert len(fields) > 120 and ("struct ibv_send_wr", "wr.atomic.rkey") in fields
    compare(f"offsetof({name}, {field})" for name, field in fields)
    compare(f"sizeof((({name} *)0)->{field})" for name, field in fields)


def test_what_ferry_allocates_has_rdma_cores_size():
    names = [name for name, _ in TYPES.findall(TEXT[TEXT.index("What Ferry allocates") :])]
    names.remove("struct ibv_port_attr")
    assert "struct ibv_wc" in names
    compare(f"sizeof({name})" for name in names)


def test_the_prototypes_are_rdma_cores():
    prototypes = re.findall(r"^(?!static)\w[\w *]*?ibv_\w+\([^;]*;", TEXT, re.MULTILINE)
    assert len(prototypes) > 20
    macros = "#undef ibv_query_port\n#undef ibv_reg_mr\n"
    output_of(THEIRS, macros + "\n".join([*prototypes, "int main(void) {}"]))


main(globals())
