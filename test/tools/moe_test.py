"""Tests ferry-bench moe. Performance is not checked here."""

import math

from programs import BENCH, main, run
from reports import CPU, mpirun, need_gpu, report

SMALL = {"tokens": 9, "hidden": 384, "experts": 7, "top_k": 3}


def moe(*flags, ranks, shape, **expected):
    sizes = [word for key, value in shape.items() for word in (f"--{key.replace('_', '-')}", str(value))]
    records = report("moe", "--iters", "2", *sizes, *flags, launcher=mpirun(ranks) if ranks > 1 else ())
    assert [record["process_rank"] for record in records] == list(range(ranks))
    for record in records:
        config, metrics = record["test_config"], record["metrics"]
        assert record["test_category"] == "moe" and config.items() >= {**shape, **expected}.items(), config
        assert metrics["wrong"] == 0 and metrics["copy_us"] > 0 and metrics["combine_copy_us"] > 0
        rows, hidden = ranks * config["tokens"] * config["top_k"], config["hidden"]
        assert metrics["dispatch_packed_bytes"] == rows * (
            hidden + hidden // 32 if config["fp8"] else 2 * hidden
        )
        assert metrics["combine_packed_bytes"] == rows * 2 * hidden
        for call in ("dispatch", "combine"):
            rate = metrics[f"{call}_crossed_bytes"] / metrics[f"{call}_us"] / 1e3
            assert math.isclose(metrics[f"{call}_gb_per_sec"], rate, rel_tol=0.01)
    return records[0]["metrics"]


def test_uneven_experts_verify_in_bf16_and_fp8():
    moe(*CPU, ranks=3, shape=SMALL, fp8=False, graph=False, path="memory", transport="shm")
    moe(*CPU, "--fp8", ranks=2, shape=SMALL, fp8=True)


def test_the_default_shape_is_the_top_8_of_64_experts_with_hidden_7168():
    metrics = moe(*CPU, ranks=1, shape={"tokens": 2}, hidden=7168, experts=64, top_k=8)
    assert metrics["dispatch_crossed_bytes"] == metrics["combine_crossed_bytes"] == 0
    moe(*CPU, ranks=1, shape={"hidden": 128}, tokens=128)


def test_a_token_counts_once_for_a_rank_and_a_result_once_for_an_expert():
    shape = {"tokens": 5, "hidden": 128, "experts": 6, "top_k": 6}
    metrics = moe(*CPU, "--transport", "tcp", ranks=2, shape=shape, path="proxy", transport="tcp")
    assert metrics["dispatch_crossed_bytes"] == 2 * 5 * 256
    assert metrics["combine_crossed_bytes"] == 2 * 5 * 3 * 256


def test_on_a_gpu():
    need_gpu()
    moe("--graph", ranks=2, shape={}, graph=True, producer="gpu", tokens=128)
    moe("--fp8", "--blocks", "2", ranks=3, shape=SMALL, fp8=True, blocks=2)
    moe("--transport", "tcp", "--graph", ranks=2, shape=SMALL, path="proxy")


def test_bad_usage_names_the_flag_and_what_is_allowed():
    for arguments, words in [
        (("moe", "--hidden", "200"), "--hidden cannot be 200; allowed: a multiple of 128"),
        (("moe", "--tokens", "0"), '--tokens cannot be "0"; allowed: 1 to 16384'),
        (("moe", "--experts", "4"), "--top-k cannot be 8 with 4 experts"),
        (("moe", "--top-k", "33"), "allowed: 1 to 32"),
        (("moe", "--fp8=yes"), "--fp8 takes no value"),
        (("moe", "--graph", "--iters", "1m"), "with --graph; allowed: 1 to"),
        (("allreduce", "--fp8"), "--fp8 is not an option of allreduce"),
    ]:
        assert words in run(BENCH, *arguments, status=2).stderr, arguments


def test_what_cannot_be_run_is_an_error():
    assert "--graph needs GPU ranks" in run(BENCH, "moe", *CPU, "--graph", status=1).stderr
    huge = ("--tokens", "16k", "--hidden", "1m", "--experts", "4k")
    assert "there is no room" in run(BENCH, "moe", *CPU, *huge, status=1).stderr


main(globals())
