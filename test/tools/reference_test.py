"""The API reference, and the comments in the public headers that it is made from."""

import re
import runpy

from programs import SOURCE, main

GENERATOR = runpy.run_path(str(SOURCE / "docs/reference.py"))
ENTRIES = GENERATOR["read_headers"]()
ITEMS = [entry for entry in ENTRIES if entry.kind == "item"]
SETS = {f"the {entry.title.lower()}": entry for entry in ENTRIES if entry.kind == "errors"}
PAGE = (SOURCE / "docs/reference.md").read_text()
SHOWN = "".join(re.findall(r"```c\n(.*?)```", PAGE, re.DOTALL))
HEADERS = "".join(path.read_text() for path in (SOURCE / "include/ferry").glob("*.h"))
STATUSES = set(re.findall(r"(FERRY_\w+) = -\d", HEADERS))
STATUS = r"FERRY_(?:ERR\w*|AGAIN)"
SET = r"the (?:[a-z]+ ){1,2}errors"


def without_comments(code):
    return re.sub(r"/\*.*?\*/", "", code, flags=re.DOTALL)


def statuses_of(entry):
    text = " ".join(entry.errors)
    return set(re.findall(STATUS, text)).union(*(statuses_of(SETS[name]) for name in re.findall(SET, text)))


def calls_with_a_status():
    others = ("ferry_setting_count", "ferry_mpi_allgather")
    calls = [item for item in ITEMS if re.match(r"(FERRY_FN |static inline )?int ferry_", item.code)]
    assert len(calls) > 140
    return [call for call in calls if call.title not in others]


def test_the_page_is_up_to_date():
    assert GENERATOR["page_of"](ENTRIES) == PAGE, "run docs/reference.py"


def test_every_exported_and_inline_call_is_there():
    public = (SOURCE / "src/ferry.map").read_text().split("FERRY_PRIVATE_")[0]
    exported = set(re.findall(r"\b(ferry_\w+);", public))
    only_for_inline_code = {"ferry_host_now_ns", "ferry_host_relax"}
    inline = set(re.findall(r"^(?:FERRY_FN|FERRY_GPU_FN|static) .*?(ferry_\w+)\(", HEADERS, re.MULTILINE))
    shown = set(re.findall(r"(ferry_\w+)\(", without_comments(SHOWN)))
    assert len(exported) > 100 and len(inline) > 40
    assert (exported | inline) - shown == only_for_inline_code


def test_every_type_constant_and_macro_is_there():
    outside_functions = re.sub(r"^\{$.*?^\}$", "", without_comments(HEADERS), flags=re.MULTILINE | re.DOTALL)
    names = set(re.findall(r"\b(?:ferry|FERRY)_\w+", outside_functions))
    guards = set(re.findall(r"#ifndef (\w+)", HEADERS)) | {"FERRY_CUDA"}  # which only `#ifdef` names
    assert len(names) > 300 and names - guards <= set(re.findall(r"\w+", without_comments(SHOWN)))


def test_every_item_has_a_description_and_an_anchor_of_its_own():
    assert [item.title for item in ITEMS if not item.paragraphs] == []
    calls = set(re.findall(r"(ferry_\w+?)(?:_sized)?\(", without_comments(SHOWN)))
    assert calls <= {item.title for item in ITEMS}
    anchors = [GENERATOR["anchor_of"](entry.title) for entry in ENTRIES if entry.title]
    assert [anchor for anchor in anchors if anchors.count(anchor) > 1] == []


def test_every_call_that_returns_a_status_names_its_errors():
    assert [call.title for call in calls_with_a_status() if not statuses_of(call)] == []


def test_every_status_and_set_that_is_named_exists():
    assert set(re.findall(STATUS, PAGE)) == STATUSES
    assert set(re.findall(SET, PAGE)) == set(SETS)
    errors = [error for entry in ENTRIES for error in entry.errors]
    assert [error for error in errors if not re.match(f"{STATUS}|{SET}|any status", error)] == []


def test_a_status_that_a_call_itself_returns_is_among_its_errors():
    code = HEADERS + "".join(path.read_text() for path in (SOURCE / "src").rglob("*.c"))
    definition = r"^(?:\w+ )*int (ferry_\w+?)(?:_sized)?\([^;{]*^\{$(.*?)^\}$"
    bodies = re.findall(definition, without_comments(code), re.MULTILINE | re.DOTALL)
    listed = {call.title: statuses_of(call) for call in calls_with_a_status()}
    assert set(listed) <= {name for name, _ in bodies}
    for name, body in bodies:
        body = body.replace("ferry_fail_null(", "ferry_fail(FERRY_ERR_ARGUMENT, ")
        returned = re.findall(rf"(?:return|ferry_fail\(|status =|[?:])\s*({STATUS})", body)
        assert name not in listed or set(returned) <= listed[name], (name, returned)


main(globals())
