"""Tests ferry-plot: what it reads, what it refuses, and what it puts into its pictures."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from programs import BUILD, Skip, main, run
from reports import CPU, mpirun, report

PLOT = BUILD / "tools/ferry-plot"


def record(category="latency", metrics=None, ranks=2, **config):
    config = {"transport": "shm", "producer": "cpu", "fifo_size": 512, "bytes": 8, **config}
    keys = {"format_version": 1, "test_category": category, "num_processes": ranks}
    return json.dumps({**keys, "test_config": config, "metrics": metrics or {"p50_us": 1.5}})


def plot(*options, status=0, **reports):
    """The words in each picture, and the lines of standard error."""
    if not importlib.util.find_spec("matplotlib"):
        raise Skip("matplotlib is not installed")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{name}.jsonl") for name in reports]
        for path, content in zip(paths, reports.values(), strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        done = run(
            sys.executable,
            PLOT,
            *paths,
            "-d",
            Path(folder, "new/plots"),
            "--format=svg",
            *options,
            status=status,
        )
        pictures = {path.stem: ElementTree.parse(path) for path in Path(folder).glob("new/plots/*.svg")}
    words = {name: [text.text for text in tree.iterfind(".//{*}text")] for name, tree in pictures.items()}
    return words, done.stderr.replace(f"ferry-plot: {folder}/", "").splitlines()


def test_every_benchmark_has_its_picture():
    small = ("--iters", "2", "--min-bytes", "1k", "--max-bytes", "2k")
    runs = {
        "signal": ("--iters", "9", "--parallel", "1,2"),
        "fifo": ("--iters", "9", "--parallel", "1,2"),
        "decode": ("--iters", "1", "--sync-only"),
        "moe": ("--iters", "1", "--tokens", "2", "--hidden", "128"),
        "regions": ("--regions", "2,4"),
        "startup": ("--iters", "1"),
        "idle": ("--iters", "1"),
        **dict.fromkeys(("latency", "put", "allreduce", "bare"), small),
    }
    records = [one for test, options in runs.items() for one in report(test, *CPU, *options)]
    records += report("bandwidth", *CPU, *small, "--pattern", "write", launcher=mpirun(2))
    pictures, _ = plot(all="".join(f"{json.dumps(one)}\n" for one in records))
    assert pictures.keys() == {*runs, "bandwidth", "bandwidth-write"}
    assert {"1 KiB", "2 KiB", "size", "bus GB/s"} <= set(pictures["allreduce"])
    assert {"1", "2", "threads", "M signals/s seen by a rank"} <= set(pictures["signal"])


def test_reports_stand_side_by_side_and_are_named_by_what_differs():
    reports = {
        "old": record(metrics={"p50_us": 7.25}),
        "new$x$": record(metrics={"p50_us": 3.5}, fifo_size=64),
    }
    words = plot(**reports)[0]["latency"]
    assert {
        "old, fifo_size=512",
        "new$x$, fifo_size=64",
        "7.25",
        "3.5",
        "shm, producer=cpu, 8 B, ranks=2",
    } <= set(words)
    assert "b, fifo_size=64" in plot("--label", "a", "--label", "b", **reports)[0]["latency"]


def test_a_record_that_only_lacks_a_key_has_a_name_too():
    assert {"gap_us=5", "the others"} <= set(plot(one=record() + record(gap_us=5))[0]["latency"])


def test_an_algorithm_splits_curves_only_where_runs_differ_in_it():
    def sweep(*algorithms):
        sizes = enumerate(algorithms, 1)
        return "".join(
            record("allreduce", {"time_us": 1}, bytes=size, algorithm=name) for size, name in sizes
        )

    assert "algorithm=one-shot" not in plot(one=sweep("one-shot", "two-shot"))[0]["allreduce"]
    joined = sweep("one-shot", "one-shot") + sweep("two-shot", "two-shot")
    assert {"algorithm=one-shot", "algorithm=two-shot"} <= set(plot(one=joined)[0]["allreduce"])


def test_a_point_is_the_median_of_the_ranks_that_took_part():
    def signal(rate, takes_part):
        metrics = {"p8_throughput_signals_per_sec": rate}
        return record("multi_gpu_signaling", metrics, participating_in_signaling=takes_part)

    lines = [signal(rate, True) for rate in (1e6, 4.25e6, 30e6)] + [signal(0, False)] * 4
    assert "4.25" in plot(one="\n".join(lines))[0]["signal"]


def test_a_heat_map_has_senders_as_rows_and_the_largest_size():
    def cell(size, sender, receiver):
        rate = {"gb_per_sec": size + 10 * sender + receiver + 0.5}
        return record("bandwidth", rate, pattern="write", bytes=size, from_rank=sender, to_rank=receiver)

    lines = [cell(size, sender, receiver) for size in (40, 20) for sender in (0, 1) for receiver in (0, 1)]
    words = plot(one="\n".join(lines))[0]["bandwidth-write"]
    assert [word for word in words if word and word.endswith(".5")] == ["40.5", "41.5", "50.5", "51.5"]


def test_reports_are_read_in_any_common_encoding_and_layout():
    forms = {
        "windows": lambda a, b: f"\ufeff{a}\r\n\r\n  \r\n{b}\r\n",
        "joined": lambda a, b: f"\ufeff{a}\n\ufeff{b}",
        "glued": lambda a, b: a + b,
        "old_mac": lambda a, b: f"{a}\r{b}\r",
        "powershell": lambda a, b: f"{a}\r\n{b}\r\n".encode("utf-16"),
        "indented": lambda a, b: "\n".join(json.dumps(json.loads(one), indent=2) for one in (a, b)),
        "slurped": lambda a, b: f"[{a},\n{b}]",
        "unversioned": lambda a, b: f"{a}\n{b}".replace('"format_version": 1, ', ""),
    }
    reports = {name: keep(record(channel="port"), record(channel="memory")) for name, keep in forms.items()}
    words = plot(**reports)[0]["latency"]
    assert {f"{name}, channel={channel}" for name in forms for channel in ("port", "memory")} <= set(words)


def test_each_line_that_cannot_be_read_is_named_and_the_rest_is_drawn():
    good = record(metrics={"p50_us": 6.75})
    lines = {
        "mpirun says hello": "'mpirun says hello' is no record",
        good[:50]: "cut short",
        "17": "no record",
        good.replace('"format_version": 1', '"format_version": 2'): "format_version is 2",
        good.replace("metrics", "matrix"): "no metrics",
        good.replace("6.75", '"6,75"'): 'p50_us is "6,75"',
        good.replace("6.75", "NaN"): "p50_us is NaN",
        good.replace("p50_us", "p51_us"): "no metric p50_us",
        good.replace("latency", "lateness"): '"lateness"; allowed:',
        record(bytes="8"): "no number for bytes",
        record("bandwidth", {"gb_per_sec": 1}, pattern="write", from_rank=2, to_rank=0): "from_rank",
        record("bandwidth", {"gb_per_sec": 1}, pattern="../up", from_rank=0, to_rank=0): "no pattern",
        "[" * 5000: "damaged",
    }
    pictures, errors = plot(status=1, one="\r\n\r\n".join([*lines, good]), empty="\n")
    assert errors.pop() == "empty.jsonl: it has nothing to draw"
    for index, (error, cause) in enumerate(zip(errors, lines.values(), strict=True)):
        assert error.startswith(f"one.jsonl:{2 * index + 1}: ") and cause in error, error
    assert "6.75" in pictures["latency"]


def test_bad_usage_is_named():
    assert "no such: No such file" in run(sys.executable, PLOT, "no such", status=1).stderr
    assert "as many labels" in run(sys.executable, PLOT, "a", "b", "--label", "a", status=2).stderr
    assert "cannot write /dev/null/latency.svg" in plot("-d", "/dev/null", status=1, one=record())[1][0]
    without = subprocess.run(
        (sys.executable, "-S", PLOT, "-"), input=record(), capture_output=True, text=True
    )
    assert without.returncode == 1 and "python3-matplotlib" in without.stderr


main(globals())
