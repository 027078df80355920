"""Draws headline.svg from the README's table: python3 docs/headline.py"""

import re
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent
ROW = re.compile(r"^\| (.+?) \| (([\d.]+) ?(\S+).*?) \| (([\d.]+).*?) \| (.+?) \|$", re.MULTILINE)

rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ferry", "font.size": 9})
rows = ROW.findall((DOCS.parent / "README.md").read_text())
figure = Figure(figsize=(9, 0.3 + 1.0 * len(rows) / 2), layout="constrained")
figure.suptitle("On one H200", fontweight="bold")
for place, (what, ours, our_figure, unit, theirs, their_figure, peer) in enumerate(rows, 1):
    axes = figure.add_subplot(len(rows) // 2, 2, place)
    figures = (float(their_figure), float(our_figure))
    bars = axes.barh((peer, "Ferry"), figures, color=("darkgrey", "tab:blue"))
    axes.bar_label(bars, (theirs, ours), padding=3)
    axes.set_title(f"{what} ({'more' if unit.endswith('/s') else 'less'} is better)", loc="left", fontsize=9)
    axes.set(xlim=(0, 1.25 * max(figures)), xticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
figure.savefig(DOCS / "headline.svg", metadata={"Date": None, "Creator": None})
