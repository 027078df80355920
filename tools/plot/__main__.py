"""Turns reports of ferry-bench into pictures: one for each benchmark, with all reports side by side."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import charts
import records
from records import ReadError, Record

EPILOGUE = """What cannot be read is named by file and line, and the rest is drawn.
Exit status: 0 all drawn, 1 a failure, 2 bad usage."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("ferry-plot", description=__doc__, epilog=EPILOGUE)
    parser.add_argument("reports", nargs="+", metavar="REPORT", help="a file, or - for standard input")
    parser.add_argument(
        "-d", "--directory", type=Path, default="plots", help="for the pictures (default plots)"
    )
    parser.add_argument("--format", choices=("png", "svg", "pdf"), default="png", help="(default png)")
    parser.add_argument("--label", action="append", help="once for each report, in place of the files' names")
    arguments = parser.parse_intermixed_args()
    if arguments.label and len(arguments.label) != len(arguments.reports):
        parser.error(f"{len(arguments.reports)} report(s) need as many labels, not {len(arguments.label)}")
    return arguments


def short_names(paths: Sequence[str]) -> Sequence[str]:
    stems = [Path(path).stem for path in paths]
    return stems if len(set(stems)) == len(stems) else paths


def load(path: str, label: str) -> Iterator[Record | ReadError]:
    name = "standard input" if path == "-" else path
    try:
        content = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        yield ReadError(name, str(error.strerror))
        return
    yield from list(charts.drawable(records.read(content, name, label))) or [
        ReadError(name, "it has nothing to draw")
    ]


def main() -> int:
    arguments = parse_arguments()
    labels = arguments.label or short_names(arguments.reports)
    items = [
        item for path, label in zip(arguments.reports, labels, strict=True) for item in load(path, label)
    ]
    errors = [item for item in items if isinstance(item, ReadError)]
    points = [item for item in items if isinstance(item, Record)]
    for read_error in errors:
        print(f"ferry-plot: {read_error.place}: {read_error.cause}", file=sys.stderr)
    if not points:
        return 1
    try:
        import drawing  # only now, so that --help and the errors need no matplotlib
    except ImportError as error:
        sys.exit(f"ferry-plot: {error}. Install python3-matplotlib, or matplotlib with pip.")
    for picture in charts.arrange(points):
        path = arguments.directory / f"{picture.name}.{arguments.format}"
        try:
            arguments.directory.mkdir(parents=True, exist_ok=True)
            drawing.draw(picture).savefig(path)
        except OSError as error:
            sys.exit(f"ferry-plot: cannot write {path}: {error.strerror}")
        print(f"Wrote {path}")
    return 1 if errors else 0


sys.exit(main())
