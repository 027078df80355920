"""A whole program's trace and NVTX ranges, switched on by the settings alone."""

import json
import os
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tools"))

from programs import BENCH, Skip, main, run  # noqa: E402

SIGNALS = (BENCH, "signal", "--parallel", "1", "--iters", "200", "--payload", "8", "--producer", "cpu")


def test_a_jobs_trace_is_one_json_file_whose_spans_nest():
    if not shutil.which("mpirun"):
        raise Skip("mpirun is not installed")
    with tempfile.TemporaryDirectory() as folder:
        run("mpirun", "-np", "2", "-x", "FERRY_TRACE", *SIGNALS, FERRY_TRACE=f"{folder}/job")
        (path,) = Path(folder).iterdir()
        trace = json.loads(path.read_text())
    assert trace["otherData"]["ferry_trace_format"] == 1
    events = trace["traceEvents"]
    ranks = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert [ranks[pid].split(" on ")[0] for pid in (1, 2)] == ["rank 0", "rank 1"]
    tracks = defaultdict(list)
    signals = Counter()
    for event in events:
        if event["ph"] == "X":
            begin = round(event["ts"] * 1000)
            tracks[event["pid"], event["tid"]].append((begin, begin + round(event["dur"] * 1000)))
            signals[event["pid"]] += event.get("args", {}).get("signals", 0)
    assert signals[1] == signals[2] >= 200
    for spans in tracks.values():
        open_ends = []
        for begin, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            open_ends = [later for later in open_ends if later > begin]
            assert all(end <= later for later in open_ends)
            open_ends.append(end)


def test_nvtx_ranges_reach_a_profiler_only_when_they_are_on():
    if "PROFILER" not in os.environ:
        assert "built without NVTX" in run(*SIGNALS, status=1, FERRY_NVTX="yes").stderr
        return
    profiler = {"NVTX_INJECTION64_PATH": os.environ["PROFILER"]}
    assert "nvtx" not in run(*SIGNALS, **profiler).stderr
    lines = Counter(run(*SIGNALS, FERRY_NVTX="yes", **profiler).stderr.splitlines())
    assert all(lines[f"nvtx push Ferry {name}"] for name in ("batch", "ferry_channel_open", "ferry_barrier"))
    assert lines["nvtx pop Ferry"] == sum(count for line, count in lines.items() if "nvtx push" in line)


if __name__ == "__main__":
    main(globals())
