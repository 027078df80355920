"""Compares the library with its recorded ABI, and checks that the comparison would notice a break."""

import functools
import shutil
from xml.etree import ElementTree

import interface
from programs import BUILD, Skip, main, run

LIBRARY = BUILD / "src/libferry.so"


@functools.cache
def calls():
    if not shutil.which("abidw"):
        raise Skip("abigail-tools is not installed")
    if ".debug_info" not in run("readelf", "-S", LIBRARY).stdout:
        raise Skip("the library was built without debug information")
    return interface.calls_of(LIBRARY)


def changed(name, change):
    tree = ElementTree.fromstring(calls())
    for struct in tree.iterfind(f".//class-decl[@name='{name}'][data-member]"):
        change(struct)
    return ElementTree.tostring(tree, encoding="unicode")


def grow(struct):
    end, last = struct.get("size-in-bits"), struct.findall("data-member")[-1]
    member = ElementTree.SubElement(struct, "data-member", {**last.attrib, "layout-offset-in-bits": end})
    ElementTree.SubElement(member, "var-decl", {**last[0].attrib, "name": "more"})
    struct.set("size-in-bits", str(int(end) + 64))


def swap_two(struct):
    first, second = (member[0] for member in struct.findall("data-member")[:2])
    first.attrib, second.attrib = second.attrib, first.attrib


def grow_and_swap_two(struct):
    swap_two(struct)
    grow(struct)


def use_reserved(struct):
    first, *_, last = (member[0] for member in struct.findall("data-member"))
    last.attrib.update(first.attrib, name="more")


def test_nothing_recorded_has_changed():
    broken = interface.breaks(calls(), interface.constants())
    assert not broken, broken


def test_the_record_is_up_to_date():
    added = interface.additions(calls(), interface.constants())
    assert not added, f"{added}\nRecord it with: python3 test/abi/interface.py {BUILD}"


def test_a_break_would_be_noticed_and_growth_allowed():
    values = interface.constants()
    assert "ferry_barrier" in interface.breaks(calls().replace("ferry_barrier", "ferry_fence"), values)
    assert "FERRY_ERR_TIMEOUT -3" in interface.breaks(calls(), values - {"FERRY_ERR_TIMEOUT -3"})
    assert "ferry_port" in interface.breaks(changed("ferry_port", grow), values)
    assert "ferry_channel_options" in interface.breaks(
        changed("ferry_channel_options", grow_and_swap_two), values
    )
    assert not interface.breaks(changed("ferry_channel_options", grow), values)
    assert not interface.breaks(changed("ferry_port", use_reserved), values)
    assert "more" in interface.additions(changed("ferry_port", use_reserved), values)
    assert "more" in interface.additions(changed("ferry_channel_options", grow), values)


main(globals())
