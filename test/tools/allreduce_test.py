"""Tests ferry-bench allreduce and decode, and their comparisons. Performance is not checked here."""

import importlib.util
import math
import sys

from programs import BENCH, BUILD, SOURCE, Skip, main, run
from reports import CPU, mpirun, need_gpu, report

METRICS = {"time_us", "alg_gb_per_sec", "bus_gb_per_sec", "host_time_us", "wrong"}
INTEGERS = ("i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64")
TYPES = (*INTEGERS, "e4m3", "e5m2", "f16", "bf16", "f32", "f64")
PYTORCH = SOURCE / "bench/compare/pytorch/compare.py"


def allreduce(*flags, ranks, sizes, settings=(), **expected):
    launcher = ("env", *settings, *(mpirun(ranks) if ranks > 1 else ()))
    records = report("allreduce", "--iters", "2", *flags, launcher=launcher)
    assert [(r["test_config"]["bytes"], r["process_rank"]) for r in records] == [
        (size, rank) for size in sizes for rank in range(ranks)
    ]
    for record in records:
        config, metrics = record["test_config"], record["metrics"]
        assert record["test_category"] == "allreduce" and metrics.keys() == METRICS
        assert config.items() >= expected.items(), config
        assert config["algorithm"] != "auto" and config["blocks"] >= 1 and config["iters"] == 2
        assert metrics["wrong"] == 0 and metrics["host_time_us"] > 0
        rate = config["bytes"] / metrics["time_us"] / 1e3
        assert math.isclose(metrics["alg_gb_per_sec"], rate, rel_tol=0.01)
        assert math.isclose(metrics["bus_gb_per_sec"], rate * 2 * (ranks - 1) / ranks, rel_tol=0.01)


def test_the_sweep_is_a_bf16_sum_in_a_team_from_1k():
    defaults = {"dtype": "bf16", "op": "sum", "memory": "team", "graph": False, "islands": 1}
    allreduce(*CPU, "--max-bytes", "5k", ranks=2, sizes=[1024, 2048, 4096], **defaults)


def test_exact_sizes_in_unregistered_memory_with_a_named_algorithm():
    for algorithm, memory in [("one-shot", "pageable"), ("two-shot", "ferry")]:
        flags = (*CPU, "--bytes", "896K,2,1002", "--algorithm", algorithm, "--memory", memory)
        allreduce(*flags, ranks=3, sizes=[896 << 10, 2, 1002], algorithm=algorithm, memory=memory)


def test_every_type_verifies():
    for dtype in TYPES:
        allreduce(*CPU, "--bytes", "20008", "--dtype", dtype, ranks=1, sizes=[20008], dtype=dtype)


def test_every_reduction_verifies():
    ops = ("product", "min", "max", "average", "premultiplied-sum")
    for op, dtype in zip(ops, ("e4m3", "i16", "f64", "f16", "u8"), strict=True):
        allreduce(*CPU, "--op", op, "--bytes", "20008", "--dtype", dtype, ranks=3, sizes=[20008], op=op)


def test_islands_are_reported():
    expected = {"algorithm": "one-shot", "islands": 2}
    allreduce(*CPU, "--bytes", "4k", ranks=3, sizes=[4096], settings=["FERRY_ISLAND_SIZE=2"], **expected)


def test_allreduce_on_a_gpu():
    need_gpu()
    sizes = [1002, 896 << 10]
    allreduce("--bytes", "1002,896K", "--graph", ranks=2, sizes=sizes, graph=True, producer="gpu")
    allreduce("--bytes", "1002,896K", "--memory", "plain", "--blocks", "1", ranks=2, sizes=sizes, blocks=1)
    allreduce("--bytes", "1002,896K", "--memory", "pageable", ranks=1, sizes=sizes, memory="pageable")


def decode(*flags, rounds, mode):
    records = report("decode", *flags, "--iters", str(rounds), launcher=mpirun(2))
    assert [(r["test_config"]["round"], r["process_rank"]) for r in records] == [
        (number, rank) for number in (*range(1, rounds + 1), "mean") for rank in range(2)
    ]
    for record in records:
        config, metrics = record["test_config"], record["metrics"]
        assert (record["test_category"], config["dtype"], config["calls"]) == ("decode", "f16", 32 * 140)
        assert (config["mode"], config["verified"]) == (mode, mode == "whole")
        assert config["graph"] == ("--graph" in flags)
        assert 0 < metrics["host_time_us"] <= metrics["full_time_us"]
    *each, mean = (record["metrics"]["full_time_us"] for record in records[::2])
    assert math.isclose(sum(each) / rounds, mean, abs_tol=0.01)


def test_decode_reports_each_round_and_their_mean():
    decode(*CPU, rounds=1, mode="whole")
    decode(*CPU, "--sync-only", rounds=3, mode="sync-only")


def test_decode_says_that_the_work_alone_is_not_verified():
    assert "not verified" in run(*mpirun(2), BENCH, "decode", *CPU, "--work-only", "--iters", "1").stdout


def test_decode_on_a_gpu():
    need_gpu()
    decode("--graph", rounds=1, mode="whole")
    decode("--work-only", rounds=1, mode="work-only")


def test_bad_usage_names_the_flag_and_what_is_allowed():
    for arguments, words in [
        (("allreduce", "--dtype", "f128"), f"allowed: {', '.join(TYPES)}"),
        (("allreduce", "--op", "get"), "allowed: sum, product, min, max"),
        (("--op", "sum", "put"), "allowed: put, get"),
        (("allreduce", "--algorithm", "ring"), "allowed: auto, one-shot, two-shot, multicast, hierarchical"),
        (("allreduce", "--bytes", "1k,0"), '--bytes cannot be "0"'),
        (("allreduce", "--bytes", "1k,6", "--dtype", "f32"), "6 bytes are no whole number of f32"),
        (("allreduce", "--min-bytes", "3"), "3 bytes are no whole number of bf16"),
        (("allreduce", "--min-bytes", "0"), "cannot sweep from 0"),
        (("allreduce", "--bytes", "1k", "--max-bytes", "2k"), "--bytes takes the place of"),
        (("allreduce", "--graph=yes"), "--graph takes no value"),
        (("allreduce", "--graph", "--iters", "1m"), "with --graph; allowed: 1 to"),
        (("allreduce", "--graph", "--memory", "pageable"), "cannot capture"),
        (("allreduce", "--sync-only"), "--sync-only is not an option of allreduce"),
        (("decode", "--dtype", "f32"), "--dtype is not an option of decode"),
        (("decode", "--work-only", "--sync-only"), "exclude each other"),
        (("decode", "--work-only", "--memory", "ferry"), "takes no --memory"),
    ]:
        assert words in run(BENCH, *arguments, status=2).stderr, arguments


def test_what_cannot_be_used_is_an_error_and_never_a_fallback():
    for flags, words in [
        (("--graph",), "--graph needs GPU ranks"),
        (("--algorithm", "multicast"), "multicast"),
        (("--algorithm", "hierarchical"), "hierarchical"),
        (("--memory", "plain"), "plain memory needs a GPU"),
    ]:
        assert words in run(BENCH, "allreduce", *CPU, "--bytes", "1k", *flags, status=1).stderr


def test_the_comparison_with_mpi():
    program = BUILD / "bench/mpi-compare"
    if not program.exists():
        raise Skip("this build has no MPI")
    rows = [line.split() for line in run(*mpirun(2), program, "1K", "4").stdout.splitlines()[-2:]]
    assert [(row[0], row[-1]) for row in rows] == [("1024", "0"), ("4", "0")]
    assert "Usage" in run(program, "3", status=2).stderr


def test_the_comparison_with_pytorch_refuses_bad_sizes():
    assert '"1q" is not a size' in run(sys.executable, "-B", PYTORCH, "--bytes", "896K,1q", status=2).stderr


def test_the_comparison_with_pytorch():
    need_gpu()
    if not importlib.util.find_spec("torch"):
        raise Skip("torch is not installed")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    flags = ("--bytes", "1K", "--no-decode")
    done = run(*torchrun, "--nproc-per-node=2", PYTORCH, *flags, GLOO_SOCKET_IFNAME="lo")
    rows = [line.split()[:2] for line in done.stdout.splitlines()[-2:]]
    assert rows == [["1024", "one-shot"], ["1024", "two-shot"]]


main(globals())
