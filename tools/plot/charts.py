"""What is drawn for each benchmark: its records, sorted into curves and matrices. It needs no matplotlib."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from records import ReadError, Record, is_number


@dataclass(frozen=True)
class Measure:
    metric: str
    title: str
    unit: float = 1


@dataclass(frozen=True)
class Benchmark:
    name: str
    sweeps: tuple[str, ...]  # the first of these that varies runs along the x axis
    measures: tuple[Measure, ...]
    derived: tuple[str, ...] = ()  # keys of test_config that follow from the run, and tell no curves apart
    choices: tuple[str, ...] = ()  # the same, unless two runs differ in them at one x


BANDWIDTH = Measure("gb_per_sec", "GB/s")
LATENCIES = (Measure("p50_us", "median (µs)"), Measure("p99_us", "99th percentile (µs)"))
MEMORY = Measure("host_bytes", "host memory (KiB)", 1024)

BENCHMARKS = {
    "multi_gpu_signaling": Benchmark(
        "signal",
        ("threads",),
        (Measure("throughput_signals_per_sec", "M signals/s seen by a rank", 1e6),),
        ("num_gpus", "group_size", "cross_group_signaling_ranks", "participating_in_signaling"),
    ),
    "fifo": Benchmark(
        "fifo",
        ("threads",),
        (
            Measure("triggers_per_sec", "M triggers/s", 1e6),
            Measure("floor_round_trip_us", "bare round trip (µs)"),
        ),
    ),
    "latency": Benchmark("latency", ("bytes",), LATENCIES, ("inline", "rounds", "threads")),
    "put": Benchmark("put", ("bytes", "threads"), (Measure("ops_per_sec", "M ops/s", 1e6), BANDWIDTH)),
    "bandwidth": Benchmark(
        "bandwidth", ("bytes",), (BANDWIDTH,), ("from_rank", "to_rank", "copies", "iters")
    ),
    "allreduce": Benchmark(
        "allreduce",
        ("bytes", "ranks"),
        (
            Measure("time_us", "time (µs)"),
            Measure("alg_gb_per_sec", "GB/s"),
            Measure("bus_gb_per_sec", "bus GB/s"),
        ),
        ("skips_scratch", "iters", "batches"),
        ("algorithm", "blocks"),
    ),
    "decode": Benchmark(
        "decode",
        (),
        (Measure("host_time_us", "host time (ms)", 1e3), Measure("full_time_us", "full time (ms)", 1e3)),
        ("round", "verified", "calls"),
    ),
    "moe": Benchmark(
        "moe",
        ("tokens", "hidden", "ranks"),
        (
            Measure("dispatch_us", "dispatch (µs)"),
            Measure("combine_us", "combine (µs)"),
            Measure("copy_us", "plain copy (µs)"),
        ),
        ("iters",),
    ),
    "idle": Benchmark(
        "idle",
        (),
        (Measure("cpu_percent", "% of a core"), Measure("wake_us", "first signal (µs)")),
        ("wakes",),
    ),
    "bare": Benchmark("bare", ("bytes",), (BANDWIDTH, *LATENCIES)),
    "regions": Benchmark(
        "regions",
        ("regions",),
        (Measure("share_us", "to share (µs)"), Measure("release_us", "to release (µs)"), MEMORY),
    ),
    "startup": Benchmark("startup", ("ranks",), (Measure("cpu_ms", "CPU time (ms)"), MEMORY), ("iters",)),
}

# These follow from the number of ranks and where they run, and would cut a sweep over ranks into points.
PLACEMENT = ("ranks_on_gpu", "ranks_take_turns")


@dataclass(frozen=True)
class Panel:
    title: str
    curves: dict[str, dict[float, list[float]]]  # by label and x: the figure of each rank, cell and run


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    sweep: str | None  # None if there is but one x, and so bars
    labels: list[str]
    panels: list[Panel]


@dataclass(frozen=True)
class HeatMap:
    name: str
    caption: str
    matrices: dict[str, dict[tuple[int | None, int | None], list[float]]]  # by label, sender and receiver


def points_of(record: Record) -> list[Record]:
    """A record of `signal` has a point for each count of threads, and a mean repeats the rounds."""
    if record.config.get("participating_in_signaling") is False or record.config.get("round") == "mean":
        return []
    if record.category != "multi_gpu_signaling":
        return [record]
    metrics: dict[int, dict[str, float]] = defaultdict(dict)
    for name, figure in record.metrics.items():
        if parts := re.fullmatch(r"p(\d{1,9})_(\w+)", name):
            metrics[int(parts[1])][parts[2]] = figure
    points = [replace(record, config={**record.config, "threads": n}, metrics=metrics[n]) for n in metrics]
    return points or [record]


def problem_with(point: Record) -> str | None:
    benchmark = BENCHMARKS.get(point.category)
    if not benchmark:
        return f"its test_category is {json.dumps(point.category)}; allowed: {', '.join(BENCHMARKS)}"
    if not any(measure.metric in point.metrics for measure in benchmark.measures):
        return f"it has no metric {benchmark.measures[0].metric}"
    for key in benchmark.sweeps:
        if not is_number(point.config.get(key)):
            return f"its test_config has no number for {key}"
    if point.category == "bandwidth":
        if not re.fullmatch(r"[a-z-]{1,40}", str(point.config.get("pattern", ""))):
            return "its test_config names no pattern"
        for key in ("from_rank", "to_rank"):
            rank = point.config.get(key, -1)
            if rank is not None and not (isinstance(rank, int) and 0 <= rank < point.config["ranks"]):
                return f"its {key} is neither null nor one of the {point.config['ranks']} ranks"
    return None


def drawable(items: Iterable[Record | ReadError]) -> Iterator[Record | ReadError]:
    """Passes on the points that can be drawn, and an error for each record that cannot."""
    for item in items:
        points = points_of(item) if isinstance(item, Record) else []
        cause = next(filter(None, map(problem_with, points)), None)
        yield from (
            [item] if isinstance(item, ReadError) else [ReadError(item.place, cause)] if cause else points
        )


def size_text(size: float) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return f"{size:.4g} B"


def phrase(key: str, value: Any) -> str:
    if key == "bytes" and is_number(value):
        return size_text(value)
    if key in ("report", "hardware", "pattern", "kind", "transport"):
        return str(value)
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"


def label(points: Sequence[Record], ignored: Iterable[str]) -> tuple[list[str], str]:
    """Names each point by what tells it from the others. What they have in common is the caption."""
    hidden = set(ignored)
    phrases = [
        {
            key: phrase(key, value)
            for key, value in {"report": point.report, **point.config}.items()
            if key not in hidden
        }
        for point in points
    ]
    common = {key: text for key, text in phrases[0].items() if all(own.get(key) == text for own in phrases)}
    labels = [", ".join(dict.fromkeys(own[key] for key in own if key not in common)) for own in phrases]
    if any(labels):
        labels = [name or "the others" for name in labels]
    return labels, ", ".join(text for key, text in common.items() if key != "report")


def chart(benchmark: Benchmark, points: Sequence[Record]) -> Chart:
    sweep = next((key for key in benchmark.sweeps if len({point.config[key] for point in points}) > 1), None)
    ignored = (*benchmark.derived, *((sweep,) if sweep else ()), *(PLACEMENT if sweep == "ranks" else ()))
    labels, caption = label(points, (*ignored, *benchmark.choices))
    places = [(name, point.config[sweep] if sweep else 0) for point, name in zip(points, labels, strict=True)]
    for key in benchmark.choices:
        chosen = {(place, str(point.config.get(key))) for point, place in zip(points, places, strict=True)}
        ignored += (key,) if len(chosen) == len(set(places)) else ()
    labels, caption = label(points, ignored)
    panels = [Panel(measure.title, {}) for measure in benchmark.measures]
    for point, name in zip(points, labels, strict=True):
        for measure, panel in zip(benchmark.measures, panels, strict=True):
            if measure.metric in point.metrics:
                figures = panel.curves.setdefault(name, {}).setdefault(
                    point.config[sweep] if sweep else 0, []
                )
                figures.append(point.metrics[measure.metric] / measure.unit)
    return Chart(benchmark.name, caption, sweep, list(dict.fromkeys(labels)), [p for p in panels if p.curves])


def heat_map(pattern: str, points: Sequence[Record]) -> HeatMap:
    """Of a sweep it takes the largest size, since the chart has them all."""
    derived = BENCHMARKS["bandwidth"].derived
    runs, _ = label(points, (*derived, "bytes", "path"))
    largest: dict[str, float] = {}
    for point, run in zip(points, runs, strict=True):
        largest[run] = max(largest.get(run, 0), point.config["bytes"])
    cells = [point for point, run in zip(points, runs, strict=True) if point.config["bytes"] == largest[run]]
    # The cells of one matrix may have taken different paths.
    chosen = [run for point, run in zip(points, runs, strict=True) if point.config["bytes"] == largest[run]]
    has_one_path = len(
        {(run, str(cell.config.get("path"))) for cell, run in zip(cells, chosen, strict=True)}
    ) == len(largest)
    labels, caption = label(cells, derived if has_one_path else (*derived, "path"))
    result = HeatMap(f"bandwidth-{pattern}", caption, {})
    for cell, name in zip(cells, labels, strict=True):
        ends = (cell.config["from_rank"], cell.config["to_rank"])
        result.matrices.setdefault(name, {}).setdefault(ends, []).append(cell.metrics[BANDWIDTH.metric])
    return result


def arrange(points: Sequence[Record]) -> Iterator[Chart | HeatMap]:
    for category, benchmark in BENCHMARKS.items():
        if own := [point for point in points if point.category == category]:
            yield chart(benchmark, own)
    cells = [point for point in points if point.category == "bandwidth"]
    for pattern in dict.fromkeys(cell.config["pattern"] for cell in cells):
        yield heat_map(pattern, [cell for cell in cells if cell.config["pattern"] == pattern])
