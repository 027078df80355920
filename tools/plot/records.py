"""Reads the reports of ferry-bench, however they were kept. docs/benchmarks.md describes the records."""

import io
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1

# Files that were joined bring their byte-order marks along.
BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*")
# The rest of a line, and the lines that carry on a record which was printed with indents.
REST_OF_RECORD = re.compile(r".*(\n([ \t]+[^\s{]|[}\]]).*)*")


@dataclass(frozen=True)
class Record:
    report: str
    place: str  # for messages: the file and line
    category: str
    config: dict[str, Any]
    metrics: dict[str, float]


@dataclass(frozen=True)
class ReadError:
    place: str
    cause: str


def is_number(value: object) -> bool:
    try:
        return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= float(value) < math.inf
    except OverflowError:
        return False


def problem_with(value: object) -> str | None:
    if not isinstance(value, dict):
        return "it is JSON, but no record"
    # MSCCL++'s records have the same shape, and no version.
    version = value.get("format_version", 1)
    if version not in range(1, FORMAT_VERSION + 1):
        return (
            f"its format_version is {json.dumps(version)}, and this ferry-plot reads up to {FORMAT_VERSION}"
        )
    for key, kind, name in (
        ("test_category", str, "a string"),
        ("test_config", dict, "an object"),
        ("metrics", dict, "an object"),
        ("num_processes", int, "a whole number"),
    ):
        if not isinstance(value.get(key), kind):
            return f"its {key} is not {name}" if key in value else f"it has no {key}"
    for name, figure in value["metrics"].items():
        if not is_number(figure):
            return f"its metric {name} is {json.dumps(figure)}, and no number from 0 up"
    return None


def check(value: Any, report: str, place: str) -> Record | ReadError:
    if cause := problem_with(value):
        return ReadError(place, cause)
    config = {**value["test_config"], "ranks": value["num_processes"]}
    return Record(report, place, value["test_category"], config, value["metrics"])


def end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def read(content: bytes, file_name: str, report: str) -> Iterator[Record | ReadError]:
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors="replace").read()
    decoder = json.JSONDecoder()
    line, counted, end = 1, 0, 0
    while (start := end_of(BETWEEN_RECORDS, text, end)) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        place = f"{file_name}:{line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = end_of(REST_OF_RECORD, text, start)
            shown = text[start:end].partition("\n")[0][:40]
            is_begun = shown.startswith(("{", "["))
            yield ReadError(
                place, "the record is cut short or damaged" if is_begun else f"{shown!r} is no record"
            )
            continue
        if isinstance(value, list) and value:  # as `jq --slurp` leaves them
            yield from (check(item, report, f"{place}: item {n}") for n, item in enumerate(value, 1))
        else:
            yield check(value, report, place)
