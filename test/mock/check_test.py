"""Tests `ferry-check --death` on the mock driver, whose GPUs have multicast."""

import shutil

from programs import BUILD, Skip, main, run

MACHINE = {"MOCK_GPUS": "3", "MOCK_MULTICAST": "2", "FERRY_SOCKET_IFNAME": "lo"}


def death_on_mock(status, **variables):
    if not shutil.which("mpirun"):
        raise Skip("mpirun is not installed")
    command = ("mpirun", "--bind-to", "none", "-np", "3", BUILD / "test/mock/ferry-check", "--death")
    return run(*command, status=status, **MACHINE, **variables)


def test_a_death_that_faults_the_survivors_is_a_failure():
    done = death_on_mock(1)
    assert "death: FAILED: 2 of 2 survivors did not get past a member's death, with NVLink" in done.stdout
    assert "rank 2 killed its own" in done.stdout and "needs FERRY_MULTICAST=no" in done.stdout, done.stdout
    assert done.stdout.count("a CUDA call failed") == 2 and done.stdout.endswith("ferry-check: FAILED\n")
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in done.stderr, done.stderr


def test_a_death_that_the_survivors_get_past_passes():
    output = death_on_mock(0, MOCK_DEATH_FAULTS="0").stdout
    assert "death: passed: all 2 survivors got past a member's death, with NVLink multicast" in output, output
    output = death_on_mock(0, FERRY_MULTICAST="no").stdout
    assert "but NVLink multicast was not used" in output and "FERRY_MULTICAST is no" in output, output


main(globals())
