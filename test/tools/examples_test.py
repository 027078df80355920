"""Runs the programs in examples/. Each checks its own results, and says so once on each rank."""

from xml.etree import ElementTree

from programs import BUILD, SOURCE, main, run
from reports import mpirun, need_gpu

RANKS = {"ping_pong": (2,), "halo": (1, 2, 3), "experts": (1, 4), "kv_cache": (3,), "custom_trigger": (1, 2)}


def check_ranks(ranks, *command):
    assert run(*(mpirun(ranks) if ranks > 1 else ()), *command).stdout.count("right") == ranks


def case_for(name, on_gpu):
    def case():
        if on_gpu:
            need_gpu()
        for ranks in RANKS[name]:
            check_ranks(ranks, BUILD / "examples" / (name if on_gpu else f"{name}_cpu"))

    return case


def test_exchange_on_gpus():
    need_gpu()
    check_ranks(2, BUILD / "examples/exchange")


def test_python_programs_give_a_port_its_recorded_size():
    record = ElementTree.parse(SOURCE / "test/abi/libferry.abi")
    port = record.find(".//class-decl[@name='ferry_port'][@size-in-bits]")
    assert port is not None
    words = int(port.attrib["size-in-bits"]) // 64
    assert f"c_uint64 * {words})" in (SOURCE / "test/tools/tensors.py").read_text()


def test_too_few_ranks_are_told_so():
    assert "even number of ranks" in run(BUILD / "examples/ping_pong_cpu", status=1).stderr
    assert "at least 2 ranks" in run(BUILD / "examples/kv_cache_cpu", status=1).stderr


sides = {"cpu_ranks": False, "gpus": True}
main(
    {
        **{f"test_{name}_on_{side}": case_for(name, sides[side]) for name in RANKS for side in sides},
        **globals(),
    }
)
