"""Tests ferry-bench as scripts use it: its flags, exit status and reports. Performance is not checked."""

import itertools
import os
import tempfile
from pathlib import Path

from programs import BENCH, main, run
from reports import CPU, mpirun, need_gpu, report

GPU_KINDS = ("pinned", "plain", "managed", "pool", "exportable-pool", "vmm", "segments")
PATTERNS = ("write", "read", "both-ways", "one-to-all", "all-to-one", "multicast")


def check_eight_ranks(records, producer, transport):
    assert [(r["test_config"]["num_groups"], r["process_rank"]) for r in records] == [
        (groups, rank) for groups in (2, 4, 8) for rank in range(8)
    ]
    for record in records:
        config, metrics = record["test_config"], record["metrics"]
        groups = config["num_groups"]
        takes_part = record["process_rank"] % (8 // groups) == 0
        assert record["test_category"] == "multi_gpu_signaling" and record["num_processes"] == 8
        assert (config["producer"], config["transport"], config["fifo_size"]) == (producer, transport, 512)
        assert (config["num_gpus"], config["group_size"]) == (8, 8 // groups)
        assert config["participating_in_signaling"] == takes_part
        assert config["path"] == ("proxy" if takes_part else "none")
        assert config["cross_group_signaling_ranks"] == list(range(0, 8, 8 // groups))
        for threads in (1, 8):
            total = metrics[f"p{threads}_total_signals"]
            assert total == takes_part * threads * 100 * (groups - 1)
            assert metrics[f"p{threads}_participating_gpus"] == groups
            assert (
                takes_part <= metrics[f"p{threads}_transport_ops"] <= metrics[f"p{threads}_triggers"] <= total
            )
            seen = (
                metrics[f"p{threads}_throughput_signals_per_sec"] * metrics[f"p{threads}_duration_us"] / 1e6
            )
            assert abs(seen - total) <= total / 100


def test_eight_cpu_ranks_signal_on_two_cores():
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    launcher = ("taskset", "-c", cores, *mpirun(8))
    check_eight_ranks(
        report("signal", *CPU, "--parallel", "1,8", "--iters", "100", launcher=launcher), "cpu", "shm"
    )


def test_eight_gpu_ranks_signal():
    need_gpu()
    check_eight_ranks(
        report("signal", "--parallel", "1,8", "--iters", "100", launcher=mpirun(8)), "gpu", "cuda_ipc"
    )


def test_three_ranks_form_three_groups_with_channels_blocks_and_payload():
    flags = ("--parallel=5", "--blocks", "2", "--channels", "3", "--payload", "1KiB", "--iters", "70")
    records = report("signal", *flags, launcher=mpirun(3))
    assert [record["metrics"]["p5_total_signals"] for record in records] == [2 * 5 * 70 * 2] * 3
    assert {record["test_config"]["payload"] for record in records} == {1024}


def test_alone_it_is_its_own_peer():
    (record,) = report("SIGNAL", "--parallel", "2", "--iters", "1k", "--fifo-size", "4kb", "--copy", "Engine")
    assert record["metrics"]["p2_total_signals"] == 2048 and record["test_config"]["fifo_size"] == 4096


def test_options_may_stand_on_either_side_of_the_test():
    done = run(BENCH, *CPU, "--iters=3", "signal", "-vohuman", "--parallel", "2", POSIXLY_CORRECT="1")
    assert "CPU producers" in done.stdout and done.stdout.splitlines()[-1].split().count("6") > 0


def test_latency_sweeps_from_a_bare_signal():
    records = report("latency", "--max-bytes", "40", "--iters", "30", "--gap-us", "10", launcher=mpirun(3))
    assert [(r["test_config"]["bytes"], r["test_config"]["inline"]) for r in records] == [
        (0, False),
        (8, True),
        (16, False),
        (32, False),
    ]
    assert all(0 < r["metrics"]["p50_us"] <= r["metrics"]["p99_us"] for r in records)


def test_latency_measures_each_size_alone_and_beside_waiters():
    for launcher in ((), mpirun(3)):
        flags = ("--waiters", "2", "--min-bytes", "8", "--max-bytes", "16", "--iters", "5")
        configs = [record["test_config"] for record in report("latency", *flags, launcher=launcher)]
        waiting = 2 * (256 if configs[0]["producer"] == "gpu" else 1)
        assert [(c["bytes"], c["waiters"]) for c in configs] == [(8, 0), (8, waiting), (16, 0), (16, waiting)]


def paths(*arguments, launcher=()):
    records = report(*arguments, "--iters", "20", launcher=launcher)
    return [(r["test_config"]["path"], r["metrics"].get("direct_share")) for r in records]


def test_a_record_names_the_path_that_the_work_took():
    direct, proxy = ("direct", 1), ("proxy", 0)
    assert paths("latency", "--bytes", "0,8,1k,64k", launcher=mpirun(3)) == [direct, direct, direct, proxy]
    assert paths("latency", "--bytes", "0,1k", "--path", "proxy") == [proxy, proxy]
    assert paths("latency", "--bytes", "8", "--channel", "memory") == [("memory", None)]
    few = ("--parallel", "2", "--bytes")
    assert paths("put", *few, "1k,8k", launcher=mpirun(2)) == [direct, proxy]
    assert paths("put", *CPU, *few, "1k", "--memory", "pageable", launcher=mpirun(2)) == [proxy]
    assert paths("put", *few, "8", "--op", "inline", launcher=mpirun(2)) == [direct]
    assert paths("bandwidth", "--pattern", "write", "--min-bytes", "1k", "--max-bytes", "1k") == [direct]
    assert paths("allreduce", "--bytes", "1k", launcher=mpirun(2)) == [("memory", None)] * 2
    assert paths("bare", *CPU, "--min-bytes", "1k") == [("none", None)]


def test_signal_and_idle_measure_the_proxy_unless_told_otherwise():
    assert paths("signal", "--parallel", "2") == paths("idle") == [("proxy", 0)]
    assert paths("signal", "--parallel", "2", "--path", "auto") == [("direct", 1)]


def test_a_printed_row_names_its_path():
    for test in ("latency", "put"):
        rows = run(BENCH, test, "--bytes", "1k,8k", "--iters", "3").stdout.splitlines()[-3:]
        assert [row.split()[-1] for row in rows] == ["path", "direct", "proxy"]


def test_warps_and_blocks_make_the_puts():
    for crew, path in itertools.product(("warp", "block"), ("auto", "proxy")):
        flags = ("--crew", crew, "--path", path, "--bytes", "3,1k", "--iters", "3")
        records = report("latency", *flags, launcher=mpirun(2))
        for op in ("put", "get"):
            records += report("put", *flags, "--op", op, "--parallel", "64")
        configs = [record["test_config"] for record in records]
        taken = "direct" if path == "auto" else "proxy"
        assert [(c["crew"], c["path"], c["bytes"]) for c in configs] == [
            (crew, taken, 3),
            (crew, taken, 1024),
        ] * 3
        assert not configs[0]["inline"] and records[-1]["metrics"]["ops"] == 3 * 64


def test_waiters_that_fill_the_gpu_are_refused():
    need_gpu()
    assert "no room for the ping-pong" in run(BENCH, "latency", "--waiters", "4k", status=1).stderr


def test_latency_over_a_memory_channel():
    for channel, sizes in [("memory", [0, 8, 16, 32]), ("packets", [8, 16, 32])]:
        for launcher in ((), mpirun(3)):
            records = report(
                "latency", "--channel", channel, "--max-bytes", "40", "--iters", "300", launcher=launcher
            )
            configs = [record["test_config"] for record in records]
            assert [(c["channel"], c["bytes"], c["inline"]) for c in configs] == [
                (channel, size, False) for size in sizes
            ]
            assert all(0 <= r["metrics"]["p50_us"] <= r["metrics"]["p99_us"] for r in records)


def test_latency_over_a_memory_channel_takes_odd_sizes():
    for channel in ("memory", "packets"):
        flags = ("--channel", channel, "--min-bytes", "3", "--max-bytes", "12k", "--iters", "20")
        assert len(report("latency", *flags, launcher=mpirun(2))) == 13


def put_between(*flags, launcher):
    (record,) = report("put", *flags, "--parallel", "3", "--iters", "20", launcher=launcher)
    return tuple(record["test_config"][key] for key in ("memory", "peer_memory", "way"))


def test_put_says_which_way_the_peers_memory_took():
    size = (*CPU, "--min-bytes", "100001", "--max-bytes", "100001")
    for flags, ranks, expected in [
        ((), 2, ("ferry", "ferry", "shared_memory")),
        (("--memory", "pageable"), 1, ("pageable", "pageable", "address")),
        (("--memory", "Pageable"), 3, ("pageable", "pageable", "staged")),
        (("--peer-memory", "pageable"), 2, ("ferry", "pageable", "staged")),
        (("--memory", "pageable", "--peer-memory", "ferry"), 2, ("pageable", "ferry", "shared_memory")),
    ]:
        assert put_between(*size, *flags, launcher=mpirun(ranks)) == expected


def test_put_stages_each_op():
    for op in ("get", "strided", "adjacent"):
        flags = (*CPU, "--op", op, "--memory", "pageable", "--min-bytes", "1m")
        assert put_between(*flags, launcher=mpirun(2))[2] == "staged"


def test_put_between_gpu_kinds():
    need_gpu()
    for kind in GPU_KINDS:
        flags = ("--memory", "plain", "--peer-memory", kind, "--min-bytes", "4k", "--max-bytes", "4k")
        assert put_between(*flags, launcher=mpirun(2))[:2] == ("plain", kind)


def test_bare_without_a_gpu_is_memcpy_on_rank_0():
    records = report(
        "bare", *CPU, "--min-bytes", "1001", "--max-bytes", "3k", "--iters", "9", launcher=mpirun(2)
    )
    records += report("bare", *CPU, "--iters", "1")
    assert [r["test_config"]["bytes"] for r in records] == [1001, 2002, 64 << 20]
    for record in records:
        assert (record["test_category"], record["test_config"]["kind"], record["process_rank"]) == (
            "bare",
            "memcpy",
            0,
        )
        assert record["metrics"]["gb_per_sec"] > 0


def test_bare_with_a_gpu():
    need_gpu()
    *copies, flag = report("bare", "--iters", "10")
    kinds = ["memcpy", "gpu_to_gpu", "gpu_to_host", "host_to_gpu", "both_ways"]
    assert [r["test_config"]["kind"] for r in copies] == kinds
    assert all(r["metrics"]["gb_per_sec"] > 0 for r in copies)
    assert flag["test_config"]["kind"] == "copy_and_flag"
    assert 0 < flag["metrics"]["p50_us"] <= flag["metrics"]["p99_us"]


def check_regions(*flags, ranks, memory):
    records = report("regions", *flags, "--regions", "3,200", launcher=mpirun(ranks))
    assert [(r["test_config"]["regions"], r["process_rank"]) for r in records] == [
        (count, rank) for count in (3, 200) for rank in range(ranks)
    ]
    for record in records:
        assert (record["test_category"], record["test_config"]["memory"]) == ("regions", memory)
        assert record["metrics"].keys() == {"share_us", "release_us", "host_bytes"}
        assert record["metrics"]["share_us"] > 0 < record["metrics"]["release_us"]


def test_regions_are_verified_round_a_ring():
    for ranks in (1, 2, 3):
        check_regions(*CPU, ranks=ranks, memory="pageable")
    check_regions(*CPU, "--memory", "ferry", ranks=2, memory="ferry")


def test_regions_on_a_gpu():
    need_gpu()
    check_regions(ranks=2, memory="plain")
    check_regions("--memory", "vmm", ranks=2, memory="vmm")


def test_put_moves_and_verifies_each_op():
    launchers = {"put": mpirun(3), "get": mpirun(2), "strided": mpirun(2), "adjacent": ()}
    for (op, launcher), path in itertools.product(launchers.items(), ("auto", "proxy")):
        flags = ("--op", op, "--min-bytes", "12", "--max-bytes", "24", "--parallel", "1,3", "--iters", "50")
        records = report("put", *flags, "--path", path, launcher=launcher)
        configs = [record["test_config"] for record in records]
        assert [(c["op"], c["threads"], c["bytes"]) for c in configs] == [
            (op, threads, size) for threads in (1, 3) for size in (12, 24)
        ]
        for record, config in zip(records, configs, strict=True):
            metrics = record["metrics"]
            assert record["test_category"] == "put" and metrics["ops"] == 50 * config["threads"]
            assert abs(metrics["ops_per_sec"] * config["bytes"] / 1e9 - metrics["gb_per_sec"]) < 1e-5
            assert config["path"] == ("proxy" if path == "proxy" or op == "strided" else "direct")
            if config["path"] == "proxy" and op != "adjacent" and config["threads"] == 1:
                assert metrics["transport_ops"] >= metrics["ops"]


def test_put_takes_the_largest_block():
    (record,) = report("put", "--parallel", "1k", "--bytes", "8", "--iters", "2")
    assert record["metrics"]["ops"] == 2048


def rank_pairs(pattern, ranks):
    senders = [None] if pattern == "all-to-one" else range(ranks)
    receivers = [None] if pattern in ("one-to-all", "multicast") else range(ranks)
    return [(sender, receiver) for sender in senders for receiver in receivers]


def check_bandwidth(records, ranks, patterns, sizes):
    configs = [record["test_config"] for record in records]
    assert [(c["pattern"], c["bytes"], c["from_rank"], c["to_rank"]) for c in configs] == [
        (pattern, size, *pair)
        for pattern in patterns
        for size in sizes
        for pair in rank_pairs(pattern, ranks)
    ]
    for record, config in zip(records, configs, strict=True):
        metrics = record["metrics"]
        copies = {"write": 1, "read": 1, "both-ways": 2}.get(config["pattern"], max(ranks - 1, 1))
        assert (record["test_category"], record["num_processes"]) == ("bandwidth", ranks)
        assert metrics.keys() == {"gb_per_sec", "sum_gb_per_sec", "first_gb_per_sec", "direct_share"}
        assert config["copies"] == copies and metrics["first_gb_per_sec"] > 0
        assert 0 < metrics["gb_per_sec"] <= metrics["sum_gb_per_sec"] * 1.00001
        assert (config.get("by") in ("multicast", "fan-out")) == (config["pattern"] == "multicast")
        assert copies > 1 or metrics["gb_per_sec"] == metrics["sum_gb_per_sec"] == metrics["first_gb_per_sec"]
        if config["pattern"] != "all-to-one":
            assert record["process_rank"] == config["to_rank" if config["pattern"] == "read" else "from_rank"]


def test_bandwidth_alone_runs_every_pattern_at_the_default_size():
    check_bandwidth(report("bandwidth", *CPU), 1, PATTERNS, [4 << 20])


def test_bandwidth_sweeps_every_pair_of_three_ranks():
    flags = ("--min-bytes", "1001", "--max-bytes", "3k", "--iters", "70")
    records = report("bandwidth", *CPU, *flags, launcher=mpirun(3))
    check_bandwidth(records, 3, PATTERNS, [1001, 2002])
    assert {record["test_config"]["iters"] for record in records} == {70}


def test_bandwidth_takes_one_pattern_and_one_size():
    for bound in ("--min-bytes", "--max-bytes"):
        flags = ("--pattern", "Both-Ways", bound, "3", "--iters", "1", "--fifo-size", "2")
        check_bandwidth(report("bandwidth", *flags), 1, ["both-ways"], [3])


def test_bandwidth_between_gpu_ranks():
    need_gpu()
    records = report("bandwidth", "--iters", "5", launcher=mpirun(3))
    check_bandwidth(records, 3, PATTERNS, [64 << 20])
    assert {record["test_config"]["producer"] for record in records} == {"gpu"}


def test_bandwidth_prints_a_matrix_or_a_row():
    for pattern, labels in [("read", ["0", "1", "2"]), ("one-to-all", ["all", "sum", "first"])]:
        done = run(*mpirun(3), BENCH, "bandwidth", *CPU, "--pattern", pattern, "--iters", "2")
        heading, *rows = (line.split() for line in done.stdout.splitlines()[-4:])
        assert heading[-4:] == ["0", "1", "2", "path"] and [row[0] for row in rows] == labels
        assert all(len(row) == 5 and row[-1] == "proxy" for row in rows)


def test_fifo_and_idle_report_their_metrics():
    records = report("fifo", "--parallel", "1,3", "--iters", "500")
    assert [record["test_config"]["threads"] for record in records] == [1, 3]
    assert all(r["metrics"]["triggers_per_sec"] > 0 < r["metrics"]["floor_round_trip_us"] for r in records)
    (record,) = report("idle", "--iters", "2")
    assert record["test_category"] == "idle" and record["metrics"].keys() >= {"cpu_percent", "wake_us"}
    (of_three,) = report("idle", "--iters", "2", "--communicators", "3")
    assert of_three["test_config"]["communicators"] == 3 and of_three["metrics"]["in_turn_wake_us"] > 0
    assert of_three["metrics"]["threads"] > record["metrics"]["threads"] > 0


def test_startup_has_a_record_for_each_rank():
    for ranks, launcher in [(1, ()), (3, mpirun(3))]:
        records = report("startup", *CPU, "--iters", "2", launcher=launcher)
        assert [record["process_rank"] for record in records] == list(range(ranks))
        for record in records:
            assert record["test_category"] == "startup" and record["test_config"]["iters"] == 2
            assert record["metrics"]["cpu_ms"] > 0 and record["metrics"]["host_bytes"] >= 0


def test_bad_usage_names_the_flag_and_what_is_allowed():
    for arguments, words in [
        (
            (),
            "allowed: signal, fifo, latency, put, bandwidth, allreduce, decode, moe, idle, bare, regions",
        ),
        (("signal", "fifo"), "one test at a time"),
        (("signal", "--paralel", "1"), "the nearest is --parallel"),
        (("signal", "--parallel"), "--parallel needs a value"),
        (("signal", "-f"), "--output-file needs a value"),
        (("decode", "--graph=yes"), "--graph takes no value"),
        (("signal", "-vx"), "there is no option -x"),
        (("signal", "--m=1"), "there is no option --m;"),
        (("signal", "--", "fifo"), "one test at a time"),
        (("signal", "--parallel", "1,,2"), "allowed: 1 to 1024"),
        (("signal", "--parallel", "8,8"), "twice"),
        (("signal", "--groups", "2"), "a divisor of the number of ranks, 1"),
        (("signal", "--iters", "-1"), '--iters cannot be "-1"'),
        (("signal", "--fifo-size", "100"), "a power of two"),
        (("signal", "--payload", "99999999999999999999"), "--payload cannot be"),
        (("signal", "--transport", "pigeon"), "allowed: auto, shm, cuda_ipc"),
        (("fifo", "--groups", "1"), "--groups is not an option of fifo"),
        (("put", "--op", "swap"), "allowed: put, get, strided, adjacent"),
        (("put", "--min-bytes", "0"), "cannot sweep from 0"),
        (("put", "--pattern", "read"), "--pattern is not an option of put"),
        (("put", "--memory", "flash"), "segments, fabric-segments, ferry"),
        (("put", "--peer-memory", "pageable"), "--peer-memory needs a second rank"),
        (("regions", "--peer-memory", "ferry"), "--peer-memory is not an option of regions"),
        (("regions", "--regions", "10,0"), "allowed: 1 to 65536"),
        (("bare", "--min-bytes", "0"), "bare cannot sweep from 0"),
        (("latency", "--channel", "radio"), "allowed: port, memory, packets"),
        (("latency", "--channel", "packets", "--min-bytes", "0"), "needs at least 1 byte"),
        (("latency", "--path", "direct"), "allowed: auto, proxy"),
        (("latency", "--crew", "grid"), "allowed: thread, warp, block"),
        (("latency", "--crew", "warp", "--bytes", "8,0"), "--crew warp needs at least 1 byte"),
        (("latency", "--crew", "block", "--channel", "memory"), "--crew block needs --channel port"),
        (("latency", "--bytes", "8", "--max-bytes", "8"), "--bytes takes the place of"),
        (("signal", "--crew", "warp"), "--crew is not an option of signal"),
        (("put", "--bytes", "8,0"), "allowed: sizes from 1"),
        (("put", "--crew", "warp", "--parallel", "32,33"), "allowed: multiples of 32"),
        (("put", "--crew", "block", "--parallel", "513"), "up to 512"),
        (("put", "--crew", "block", "--op", "strided"), "--op strided needs --crew thread"),
        (("put", "--op", "inline", "--bytes", "16"), "allowed: a size of 8"),
        (("put", "--op", "inline", "--memory", "pageable"), "allowed: --memory ferry"),
        (("latency", "--waiters", "0"), "allowed: 1 to 4096"),
        (("latency", "--waiters", "1", "--channel", "memory"), "--waiters needs --channel port"),
        (("idle", "--channel", "memory"), "--channel is not an option of idle"),
        (("bandwidth", "--pattern", "ring"), f"allowed: {', '.join(PATTERNS)}"),
        (("bandwidth", "--parallel", "2"), "--parallel is not an option of bandwidth"),
        (("bandwidth", "--max-bytes", "0"), "bandwidth cannot sweep from 0"),
        (("bandwidth", "--min-bytes", "2k", "--max-bytes", "1K"), "--min-bytes is above --max-bytes"),
        (("latency", "--min-bytes", "2k", "--max-bytes", "1K"), "--min-bytes is above --max-bytes"),
    ]:
        assert words in run(BENCH, *arguments, status=2).stderr, arguments
    assert "FERRY_SPIN_US" in run(BENCH, "idle", status=2, FERRY_SPIN_US="soon").stderr
    words = {"--payload", "bandwidth", "--pattern", "bare", "--regions", "--peer-memory", "--channel"}
    assert words <= set(run(BENCH, "--help").stdout.split())


def test_what_cannot_be_used_is_an_error_and_never_a_fallback():
    assert "verbs" in run(BENCH, "signal", "--transport", "verbs", status=1).stderr
    assert "cuda_ipc" in run(BENCH, "signal", "--transport", "cuda_ipc", status=1, FERRY_GPU="none").stderr
    assert "--producer gpu" in run(BENCH, "signal", "--producer", "gpu", status=1, FERRY_GPU="none").stderr
    assert "--copy kernel" in run(BENCH, "signal", "--copy", "kernel", *CPU, status=1).stderr
    for test, kind in [("put", "pinned"), ("put", "plain"), ("regions", "vmm")]:
        done = run(BENCH, test, "--memory", kind, status=1, FERRY_GPU="none")
        assert f"{kind} memory needs a GPU" in done.stderr


def test_a_report_that_cannot_be_written_is_an_error():
    quick = ("signal", *CPU, "--parallel", "1", "--iters", "1", "-o", "json", "-f")
    with tempfile.TemporaryDirectory() as folder:
        for path in (f"{folder}/missing/report.jsonl", folder, "/dev/full"):
            assert f"cannot write the report {path}" in run(BENCH, *quick, path, status=1).stderr


def test_a_run_that_cannot_start_leaves_the_old_report():
    with tempfile.NamedTemporaryFile("w") as old:
        print("kept", file=old, flush=True)
        run(BENCH, "signal", *CPU, "--groups", "2", "-f", old.name, status=2)
        assert Path(old.name).read_text() == "kept\n"


def test_ranks_that_take_turns_on_a_gpu_are_warned_once_and_finish():
    need_gpu()
    with tempfile.TemporaryDirectory() as no_daemon:
        done = run(
            *mpirun(2), BENCH, "latency", "--max-bytes", "8", FERRY_GPU="0", CUDA_MPS_PIPE_DIRECTORY=no_daemon
        )
    assert done.stderr.count("take turns") == 1 and "taking turns" in done.stdout


def test_a_payload_from_kernels_that_fill_the_gpu_is_refused():
    need_gpu()
    done = run(BENCH, "signal", "--blocks", "1k", "--parallel", "1k", "--payload", "8", status=1)
    assert "no room to copy" in done.stderr


def test_a_short_option_may_have_an_equals_sign():
    with tempfile.NamedTemporaryFile("r") as file:
        run(BENCH, "signal", *CPU, "--parallel=1", "--iters=1", "-o=json", f"-f={file.name}")
        assert "multi_gpu_signaling" in file.read()


main(globals())
