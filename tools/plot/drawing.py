"""Draws charts and heat maps. Of several figures for one point it shows the median and the range."""

import textwrap
from collections.abc import Iterable, Sequence
from statistics import median

from charts import Chart, HeatMap, Panel, size_text
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

rcParams["svg.fonttype"] = "none"  # so that the words can be searched for
rcParams["text.parse_math"] = False  # a file's name may have dollar signs

COLOURS, MARKERS = 10, "osD^vP*X"
MOST_TICKS, MOST_NUMBERED_RANKS = 8, 12


def number_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def titled_figure(name: str, caption: str, width: float, height: float) -> Figure:
    lines = textwrap.wrap(caption, int(14 * width))
    figure = Figure(figsize=(width, height + 0.17 * len(lines)), dpi=120, layout="constrained")
    figure.suptitle(name, fontweight="bold")
    figure.supxlabel("\n".join(lines), fontsize=8, color="dimgrey")
    return figure


def ranges(samples: Iterable[list[float]]) -> list[Sequence[float]]:
    return list(zip(*((median(one) - min(one), max(one) - median(one)) for one in samples), strict=True))


def thinned(ticks: Sequence[float], most: int) -> Sequence[float]:
    return ticks[:: -(-len(ticks) // most)]


def draw_curves(axes: Axes, chart: Chart, panel: Panel) -> None:
    for name, curve in panel.curves.items():
        index, xs = chart.labels.index(name), sorted(curve)
        samples = [curve[x] for x in xs]
        style = f"C{index % COLOURS}{MARKERS[(index + index // COLOURS) % len(MARKERS)]}-"
        axes.errorbar(xs, list(map(median, samples)), ranges(samples), fmt=style, ms=4, capsize=2, label=name)
    xs = sorted({x for curve in panel.curves.values() for x in curve})
    if xs[0] > 0:
        axes.set_xscale("log", base=2)
    else:  # a bare signal has 0 bytes
        axes.set_xscale("symlog", base=2, linthresh=xs[1] if xs[1:] else 1, linscale=0.5)
    ticks = thinned(xs, MOST_TICKS)
    axes.set_xticks(ticks, [size_text(x) if chart.sweep == "bytes" else f"{x:,}" for x in ticks], fontsize=8)
    axes.set_xticks([], minor=True)
    figures = [figure for curve in panel.curves.values() for one in curve.values() for figure in one]
    if max(figures) > 20 * min(figures) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if max(figures) < 1000 * min(figures) else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number_text(value)))
    else:
        axes.set_ylim(0, 1.1 * max(figures) or 1)
    axes.set(xlabel="size" if chart.sweep == "bytes" else chart.sweep, ylabel=panel.title)
    axes.grid(alpha=0.3)


def draw_bars(axes: Axes, chart: Chart, panel: Panel) -> None:
    for name, curve in panel.curves.items():
        index, sample = chart.labels.index(name), curve[0]
        hatch = ("", "//", "..", "xx")[index // COLOURS % 4]
        colour = f"C{index % COLOURS}"
        axes.bar(index, median(sample), yerr=ranges([sample]), color=colour, hatch=hatch, label=name)
    # Below the bars, since above a whisker they would read as its end.
    places = [chart.labels.index(name) for name in panel.curves]
    axes.set_xticks(places, [number_text(median(curve[0])) for curve in panel.curves.values()], fontsize=8)
    axes.set(xlim=(-1, len(chart.labels)), ylabel=panel.title)


def draw_chart(chart: Chart) -> Figure:
    width = max(7.5, 5.0 * len(chart.panels))
    names = {name: textwrap.fill(name, int(12 * width)) for name in chart.labels if len(chart.labels) > 1}
    legend_height = 0.2 * sum(1 + text.count("\n") for text in names.values())
    figure = titled_figure(chart.name, chart.caption, width, 4.2 + legend_height)
    grid = figure.add_gridspec(2, len(chart.panels), height_ratios=(4, legend_height + 0.01))
    handles = {}
    for column, panel in enumerate(chart.panels):
        axes = figure.add_subplot(grid[0, column])
        (draw_curves if chart.sweep else draw_bars)(axes, chart, panel)
        handles.update({drawn.get_label(): drawn for drawn in axes.containers})
    if names:
        below = figure.add_subplot(grid[1, :])
        below.axis("off")
        below.legend(
            [handles[name] for name in names], names.values(), loc="center", frameon=False, fontsize=9
        )
    return figure


def draw_heat_map(heat_map: HeatMap) -> Figure:
    rates = {
        name: {ends: median(one) for ends, one in cells.items()} for name, cells in heat_map.matrices.items()
    }
    highest = max(rate for cells in rates.values() for rate in cells.values()) or 1
    is_square = any(None not in ends for cells in rates.values() for ends in cells)
    figure = titled_figure(heat_map.name, heat_map.caption, 1.5 + 5 * len(rates), 5.4 if is_square else 3)
    for column, (name, cells) in enumerate(rates.items(), 1):
        axes = figure.add_subplot(1, len(rates), column)
        # A pattern with all ranks at one end is one row, whichever end that is.
        is_turned = all(receiver is None for _, receiver in cells)
        cells = {(ends[1], ends[0]) if is_turned else ends: rate for ends, rate in cells.items()}
        rows, columns = (
            sorted({ends[side] for ends in cells}, key=lambda rank: rank or 0) for side in (0, 1)
        )
        matrix = [[cells.get((row, other), float("nan")) for other in columns] for row in rows]
        image = axes.imshow(matrix, vmin=0, vmax=highest, aspect="auto", interpolation="nearest")
        for axis, ranks in ((axes.yaxis, rows), (axes.xaxis, columns)):
            places = [int(place) for place in thinned(range(len(ranks)), 16)]
            axis.set_ticks(places, ["all" if ranks[place] is None else str(ranks[place]) for place in places])
        axes.set(
            xlabel="from rank" if is_turned else "to rank", ylabel="to rank" if is_turned else "from rank"
        )
        axes.set_title(textwrap.fill(name, 55), fontsize=9)
        for (row, other), rate in cells.items() if len(columns) <= MOST_NUMBERED_RANKS else ():
            ink = "black" if rate > 0.6 * highest else "white"
            place = (columns.index(other), rows.index(row))
            axes.text(*place, number_text(rate), ha="center", va="center", color=ink, fontsize=8)
    figure.colorbar(image, ax=figure.axes, label="GB/s")
    return figure


def draw(picture: Chart | HeatMap) -> Figure:
    return draw_chart(picture) if isinstance(picture, Chart) else draw_heat_map(picture)
