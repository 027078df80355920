"""Tests ferry-check as an operator uses it: its result for each transport, and its exit status."""

import re
import shutil

from programs import CHECK, Skip, info, main, run

# Whatever the network transports send stays on this machine.
LOCAL = {"FERRY_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo"}


def mpirun():
    if not shutil.which("mpirun"):
        raise Skip("mpirun is not installed")
    return ("mpirun", "--bind-to", "none")


def results(output):
    return dict(re.findall(r"^(\w+): (passed|not usable|FAILED):", output, re.MULTILINE))


def expected_results():
    transports = {t["name"]: "passed" if t["usable"] else "not usable" for t in info(**LOCAL)["transports"]}
    return {**transports, "multicast": "passed"}


def test_alone_it_checks_every_transport():
    output = run(CHECK, **LOCAL).stdout
    assert output.startswith(f"Ferry {info()['version']}: 1 rank on 1 host\n"), output
    assert results(output) == expected_results(), output
    assert output.endswith("ferry-check: passed\n")


def test_three_ranks_are_three_pairs():
    output = run(*mpirun(), "-np", "3", CHECK, **LOCAL).stdout
    assert results(output) == expected_results(), output
    assert set(re.findall(r": passed: (\d+) pairs", output)) == {"3"}, output
    assert re.search(r"host, ferry_alloc +3 pairs, shared memory, .* GB/s, 3 with a memory channel", output)
    assert re.search(r"host, pageable +3 pairs, staged", output), output
    assert bool(re.search(r"GPU, cudaMalloc +3 pairs", output)) == bool(info()["gpus"]), output
    real = "channel by multicast, kernel calls by multicast\n"
    fallback = r"channel by fan-out, kernel calls by loops, because: rank \d: \w"
    assert re.search(f"ranks 0 to 2: ({real}|{fallback})", output), output
    assert ("passed: by NVLink multicast" in output) == (real in output), output


def test_info_says_why_there_is_no_multicast():
    assert info(FERRY_MULTICAST="no")["multicast"] == [
        {"supported": False, "reason": "FERRY_MULTICAST is no", "granularity": 0}
    ]


def test_a_named_transport_is_the_only_one():
    assert results(run(CHECK, "--transport", "shm", **LOCAL).stdout) == {"shm": "passed"}
    assert results(run(CHECK, FERRY_TRANSPORT="shm", **LOCAL).stdout) == {"shm": "passed"}


def test_a_named_transport_that_is_not_usable_fails():
    output = run(CHECK, "--transport", "cuda_ipc", status=1, FERRY_GPU="none", **LOCAL).stdout
    assert re.search(r"^cuda_ipc: FAILED: not usable: rank 0 \(.*\): \w", output, re.MULTILINE), output
    assert output.endswith("ferry-check: FAILED\n")


def test_a_death_is_tested_on_cpu_ranks_if_they_map_each_other():
    command = (*mpirun(), "-np", "2", CHECK, "--death")
    output = run(*command, FERRY_GPU="none", **LOCAL).stdout
    assert results(output) == {"death": "passed"} and "multicast was not used" in output, output
    output = run(*command, status=1, FERRY_GPU="none", FERRY_TRANSPORT="tcp", **LOCAL).stdout
    assert "not tested" in output and "cannot map each other's memory" in output, output
    assert "at least two ranks" in run(CHECK, "--death", status=2, **LOCAL).stderr


def test_bad_usage_is_status_2():
    assert "Usage: ferry-check" in run(CHECK, "--help").stdout
    for arguments in (
        ["--nonsense"],
        ["shm"],
        ["--transport"],
        ["--death", "--transport", "shm"],
        ["--transport", "pigeon"],
    ):
        done = run(CHECK, *arguments, status=2)
        assert "--transport NAME" in done.stderr or "allowed: auto" in done.stderr, done.stderr
        assert done.stdout == ""
    assert "FERRY_FIFO_SIZE" in run(CHECK, status=2, FERRY_FIFO_SIZE="many").stderr


main(globals())
