"""The docs beside the code that they describe."""

import re
import runpy
import tempfile
from pathlib import Path

from programs import BUILD, SOURCE, Skip, info, main, run
from reports import mpirun

HEADERS = SOURCE / "include/ferry"
PAGES = [*SOURCE.glob("*.md"), *(SOURCE / "docs").glob("*.md"), SOURCE / "test/README.md"]


def build_and_run(source, *launcher):
    if "asan" in run("readelf", "-d", BUILD / "src/libferry.so").stdout:
        raise Skip("a program without the sanitizer cannot load this library")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.c").write_text(source)
        library = (f"-L{BUILD}/src", "-lferry", f"-Wl,-rpath,{BUILD}/src")
        run(
            "cc",
            "-Wall",
            "-Werror",
            f"{folder}/program.c",
            f"-I{HEADERS.parent}",
            *library,
            "-o",
            f"{folder}/program",
        )
        return run(*launcher, f"{folder}/program").stdout


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    ]
    assert len(links) > 100
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


def test_every_call_and_type_that_is_named_exists():
    known = set(re.findall(r"ferry_\w+", "".join(path.read_text() for path in HEADERS.rglob("*.h"))))
    known |= {"ferry_transport", "ferry_network", "ferry_version", "ferry_trace_format"}
    kernels = (SOURCE / "src/collective/kernels.c").read_text().replace('" #name "', "NAME")
    known |= set(re.findall(r'"(ferry_\w+)"', kernels))
    named = {name for page in PAGES for name in re.findall(r"(?<!#)\bferry_\w*[a-z]\b", page.read_text())}
    assert len(named) > 100 and named <= known, named - known


def test_the_tutorials_program_prints_what_the_tutorial_shows():
    page = (SOURCE / "docs/tutorial.md").read_text()
    source, shown = (page.split(f"```{kind}\n")[1].split("```")[0] for kind in ("c", "text"))
    printed = build_and_run(source, *mpirun(2))
    assert shown and sorted(printed.splitlines()) == shown.splitlines()


def test_the_sizes_for_other_languages_are_right():
    rows = re.findall(
        r"^\| (`ferry_.*`) \| (\d+) \|$", (SOURCE / "docs/installing.md").read_text(), re.MULTILINE
    )
    sizes = {name: size for names, size in rows for name in names.split("`")[1::2]}
    prints = "".join(f'printf("%zu ", sizeof({name}));' for name in sizes)
    shown = build_and_run(f"#include <stdio.h>\n#include <ferry/types.h>\nint main(void) {{ {prints} }}")
    assert len(sizes) > 5 and shown.split() == list(sizes.values())


def test_the_readmes_picture_and_table_have_the_figures_of_the_performance_page():
    outputs = runpy.run_path(str(SOURCE / "docs/headline.py"))["outputs"]()
    stale = [path.name for path, text in outputs.items() if path.read_text() != text]
    assert len(outputs) == 2 and not stale, f"run python3 docs/headline.py to update {stale}"


def test_the_docs_have_every_setting_and_status():
    page = (SOURCE / "docs/settings.md").read_text()
    for setting in info()["settings"]:
        default = f"`{setting['default']}`" if setting["default"] else "none"
        assert f"| `{setting['name']}` | {default} | {setting['allowed']} | {setting['help']} |" in page, (
            setting
        )
    statuses = re.findall(r"(FERRY_ERR_\w+) =", (HEADERS / "types.h").read_text())
    assert statuses and all(status in (SOURCE / "docs/api.md").read_text() for status in statuses)


def test_troubleshooting_has_every_status_and_quotes_only_what_the_library_says():
    page = (SOURCE / "docs/troubleshooting.md").read_text()
    statuses = re.findall(r"(FERRY_ERR_\w+) =", (HEADERS / "types.h").read_text())
    assert [status for status in statuses if f"### `{status}`" not in page] == []
    code = "".join(path.read_text() for path in (SOURCE / "src").rglob("*.[ch]"))
    said = re.sub(r'"\s+"', "", code)
    quotes = [
        quote for cell in re.findall(r"^\| (`.*?) \|", page, re.MULTILINE) for quote in cell.split("`")[1::2]
    ]
    assert len(quotes) > 50
    assert [quote for quote in quotes if not re.search(re.escape(quote).replace("…", "%."), said)] == []


main(globals())
