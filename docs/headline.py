"""Makes the README's picture and table from the tables of performance.md: python3 docs/headline.py"""

import re
from dataclasses import dataclass
from pathlib import Path

DOCS = Path(__file__).resolve().parent
DEEPEP, MSCCLPP, NCCL = "DeepEP v1", "MSCCL++ 0.9", "NCCL 2.30"
NVSHMEM, PYTORCH = "NVSHMEM 3.4", "PyTorch 2.11"


@dataclass(frozen=True)
class Comparison:
    """Ferry's figure and the other library's, each named by its row and column in performance.md."""

    title: str
    unit: str
    ours: tuple[str, str]
    other: str
    theirs: tuple[str, str]


COMPARISONS = (
    Comparison(
        "Allreduce of 32 KiB in a graph", " us", ("`all_reduce`", "32 KiB"), NCCL, ("`all_reduce`", "32 KiB")
    ),
    Comparison(
        "Allreduce of 64 MiB in a graph",
        " us",
        ("64 MiB", "Ferry, 2 ranks"),
        PYTORCH,
        ("64 MiB", "PyTorch, 2 ranks"),
    ),
    *(
        Comparison(
            f"{call} of 128 tokens, in 32 blocks",
            " us",
            ("`ferry.ep`, 32 blocks", f"{call}, 2 ranks"),
            DEEPEP,
            ("DeepEP, 32 SMs", f"{call}, 2 ranks"),
        )
        for call in ("Dispatch", "Combine")
    ),
    *(
        Comparison(f"{title}, direct", unit, (row, "Ferry"), NVSHMEM, (row, "NVSHMEM"))
        for title, unit, row in (
            ("Latency of 8 bytes with a signal", " us", "8 bytes with a signal (us)"),
            ("Scattered puts of 1 KiB", " M/s", "Scattered puts of 1 KiB from 512 threads (M/s)"),
        )
    ),
    Comparison(
        "Signals delivered, through the proxy",
        " M/s",
        ("512 threads", "Signals delivered (M/s)"),
        MSCCLPP,
        ("MSCCL++, its best result", "Signals delivered (M/s)"),
    ),
    Comparison(
        "Share of a CPU core used when idle",
        "%",
        ("Ferry, default settings", "CPU use (% of a core)"),
        MSCCLPP,
        ("MSCCL++", "CPU use (% of a core)"),
    ),
)

# The picture has two columns of panels, each with a title and two bars. Sizes are in pixels.
PANEL_WIDTH, PANEL_HEIGHT, HEADING_HEIGHT = 450, 88, 44
MARGIN, BAR_LEFT, LONGEST_BAR, BAR_HEIGHT = 16, 110, 250, 20


def figure(page: str, row: str, column: str) -> str:
    found: list[str] = []
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        found += [cells[header.index(column)] for cells in rows if cells[0] == row and column in header]
    if len(found) != 1:
        raise LookupError(f'performance.md has {len(found)} cells in row "{row}" and column "{column}"')
    return found[0].replace("*", "")


def figures_of(page: str, comparison: Comparison) -> tuple[str, str]:
    """A cell may hold both, as "Ferry's / the other's"."""
    return figure(page, *comparison.ours).split(" / ")[0], figure(page, *comparison.theirs).split(" / ")[-1]


def table(page: str) -> str:
    lines = [
        "| On one H200 ([method](docs/performance.md#on-one-gpu)) | Ferry | Other library | Its name |",
        "|---|---|---|---|",
    ]
    for each in COMPARISONS:
        ours, theirs = (text + each.unit for text in figures_of(page, each))
        lines.append(f"| {each.title} | {ours} | {theirs} | {each.other} |")
    return "".join(line + "\n" for line in lines)


def panel(page: str, comparison: Comparison) -> list[str]:
    figures = figures_of(page, comparison)
    values = [float(text.replace(",", "")) for text in figures]
    better = "higher" if comparison.unit.endswith("/s") else "lower"
    shapes = [
        f'<text x="{MARGIN}" y="14">{comparison.title} <tspan fill="#666">({better} is better)</tspan></text>'
    ]
    for bar, (name, colour) in enumerate((("Ferry", "#1f77b4"), (comparison.other, "#a9a9a9"))):
        top = 24 + bar * (BAR_HEIGHT + 4)
        baseline = top + 14
        width = max(1, round(LONGEST_BAR * values[bar] / max(values)))
        shapes += [
            f'<text x="{BAR_LEFT - 6}" y="{baseline}" text-anchor="end">{name}</text>',
            f'<rect x="{BAR_LEFT}" y="{top}" width="{width}" height="{BAR_HEIGHT}" fill="{colour}"/>',
            f'<text x="{BAR_LEFT + width + 6}" y="{baseline}">{figures[bar]}{comparison.unit}</text>',
        ]
    return shapes


def picture(page: str) -> str:
    width, height = 2 * PANEL_WIDTH, HEADING_HEIGHT + PANEL_HEIGHT * ((len(COMPARISONS) + 1) // 2)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        f' viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="{MARGIN}" y="26" font-size="15" font-weight="bold">On one H200</text>',
    ]
    for place, comparison in enumerate(COMPARISONS):
        left, top = PANEL_WIDTH * (place % 2), HEADING_HEIGHT + PANEL_HEIGHT * (place // 2)
        lines += [f'<g transform="translate({left} {top})">', *panel(page, comparison), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def outputs() -> dict[Path, str]:
    """The text that each generated file should have."""
    page = (DOCS / "performance.md").read_text()
    readme = DOCS.parent / "README.md"
    text = readme.read_text()
    old = re.search(r"<details>.*?^((?:\|[^\n]*\n)+)", text, re.MULTILINE | re.DOTALL)
    if not old:
        raise LookupError("README.md has no table inside <details>")
    return {
        readme: text[: old.start(1)] + table(page) + text[old.end(1) :],
        DOCS / "headline.svg": picture(page),
    }


if __name__ == "__main__":
    for path, content in outputs().items():
        path.write_text(content)
