"""Writes reference.md from the comments in the public headers: python3 docs/reference.py

A header is read as blocks, which blank lines separate:

- The first comment introduces the header, and its first sentence goes in the table of contents.
- `/* ---- Title ---- */` starts a section.
- A comment directly above declarations describes them. A call that returns a status ends its comment with
  "Errors:" and a list, whose entries are separated by semicolons.
- A comment by itself is the section's text, unless it defines a set of errors: "Wait errors:" and such a
  list. An entry of any list can then say "the wait errors".
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

DOCS = Path(__file__).resolve().parent
HEADERS = DOCS.parent / "include/ferry"
ORDER = (
    "ferry",
    "mpi",
    "device",
    "memory",
    "multicast",
    "stream",
    "team",
    "team_extension",
    "collective",
    "ep",
    "suspend",
    "interrupt",
    "observe",
    "types",
)

PREFACE = """# API reference

This page has every public call, type and constant. If you are new to Ferry, start with the
[tutorial](tutorial.md). The [glossary](glossary.md) defines the terms, and [Errors](#errors) explains the
lists of statuses.

The page is generated from the comments in [`include/ferry`](../include/ferry). To change it, edit those and
run `python3 docs/reference.py`."""

BLOCK = re.compile(
    r"""(?P<comment>^/\*(?s:.*?)\*/\n)?
        (?P<code>(?:
            ^\#(?:if|else|endif).*\n
          | ^\#define\ \w+[ (](?:.*\\\n)*.*\n
          | ^[A-Za-z][^;{]*(?:;|\{.*\};|\{\n(?s:.*?)^\}.*).*\n
        )*)""",
    re.MULTILINE | re.VERBOSE,
)
FRAME = re.compile(r"^#ifdef __cplusplus\n.*\n#endif\n|^#(ifndef|include) .*\n", re.MULTILINE)
DECLARED = re.compile(r"^(?:#define (\w+)|(?=\w).*?\b(ferry_\w+)(?:\(|\)\(| \{|;))", re.MULTILINE)
MENTION = re.compile(
    r"`[^`]*`|\"[^\"]*\"|<[\w/]+\.h>|docs/[\w-]+\.md"
    r"|\b(?:ferry|FERRY)_\w+(?:\(\))?|\bthe (?:[a-z]+ ){1,2}errors"
)


@dataclass
class Entry:
    """A heading with what lies under it. Plain text has no title."""

    kind: str  # header, section, text, errors or item
    title: str
    paragraphs: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    code: str = ""


# ---- Reading ----


def paragraphs_of(comment: str) -> list[str]:
    text = re.sub(r"^ \*", "", comment.strip()[2:-2], flags=re.MULTILINE)
    return [" ".join(part.split()) for part in re.split(r"\n\n|\n(?= Errors:)", text) if part.strip()]


def split_errors(text: str) -> list[str]:
    return text.split(": ", 1)[1].removesuffix(".").split("; ")


def signatures_of(code: str) -> str:
    code = re.sub(r"^#(if|else|endif).*\n", "", code, flags=re.MULTILINE)
    return re.sub(r"\n\{\n.*?^\}$", ";", code, flags=re.MULTILINE | re.DOTALL).strip()


def names_in(code: str) -> list[str]:
    """The names that the code declares. A function's `_sized` form comes after its macro."""
    names = dict.fromkeys(macro or other for macro, other in DECLARED.findall(code))
    return sorted(names, key=lambda name: name.endswith("_sized"))


def entry_of(paragraphs: list[str], code: str) -> Entry:
    if code:
        has_errors = bool(paragraphs) and paragraphs[-1].startswith("Errors: ")
        errors = split_errors(paragraphs.pop()) if has_errors else []
        return Entry("item", names_in(code)[0], paragraphs, errors, code)
    if section := re.fullmatch(r"---- (.*) ----", paragraphs[0]):
        return Entry("section", section[1])
    if name := re.match(r"([A-Z][a-z ]* errors): ", paragraphs[0]):
        return Entry("errors", name[1], errors=split_errors(paragraphs[0]))
    return Entry("text", "", paragraphs)


def read_header(name: str, text: str) -> list[Entry]:
    introduction, rest = text.split("*/\n", 1)
    entries = [Entry("header", name, paragraphs_of(introduction + "*/"))]
    items: dict[str, Entry] = {}
    for block in BLOCK.finditer(FRAME.sub("", rest)):
        paragraphs, code = paragraphs_of(block["comment"] or ""), signatures_of(block["code"])
        if not paragraphs and not code:
            continue
        entry = entry_of(paragraphs, code)
        if entry.title in items:  # the other branch of an #ifdef
            items[entry.title].paragraphs += entry.paragraphs
            continue
        entries.append(entry)
        if entry.kind == "item":
            items[entry.title] = entry
    return entries


def read_headers() -> list[Entry]:
    paths = sorted(HEADERS.glob("*.h"), key=lambda path: ORDER.index(path.stem))
    return [entry for path in paths for entry in read_header(path.name, path.read_text())]


# ---- Writing ----


def anchor_of(title: str) -> str:
    return "#" + re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def link_targets(entries: list[Entry]) -> dict[str, str]:
    """Where each mention leads. Statuses lead nowhere, or the lists of errors would be all links."""
    targets = {}
    for entry in entries:
        if entry.kind == "header":
            mentions = [f"<ferry/{entry.title}>"]
        elif entry.kind == "errors":
            mentions = [f"the {entry.title.lower()}"]
        elif entry.code.startswith("enum") and entry.title != "ferry_status":
            mentions = [entry.title, *re.findall(r"[{,]\s*(FERRY_\w+)", re.sub(r"/\*.*", "", entry.code))]
        else:
            mentions = names_in(entry.code)
        targets.update(dict.fromkeys(mentions, anchor_of(entry.title)))
    return targets


def markdown_of(text: str, targets: dict[str, str]) -> str:
    def mark(match: re.Match[str]) -> str:
        mention = match[0]
        if mention.startswith("docs/"):
            return f"[{mention}]({mention.removeprefix('docs/')})"
        shown = mention if mention.startswith(("`", '"', "the ")) else f"`{mention}`"
        target = targets.get(mention.removesuffix("()"))
        return f"[{shown}]({target})" if target else shown

    return MENTION.sub(mark, text)


def contents_of(entries: list[Entry], targets: dict[str, str]) -> str:
    lines: list[str] = []
    for entry in entries:
        link = f"]({anchor_of(entry.title)})"
        if entry.kind == "header":
            summary = re.split(r"(?<=\.) ", entry.paragraphs[0])[0]
            lines.append(f"- **[{entry.title}{link}.** {markdown_of(summary, targets)}")
        elif entry.kind == "section":
            lines.append(f"  - [{entry.title}{link}:")
        elif entry.kind == "item":
            if lines[-1].startswith("-"):
                lines.append("  -")
            lines[-1] += f"{',' if lines[-1].endswith(')') else ''} [`{entry.title}`{link}"
    return "\n".join(lines)


def parts_of(entry: Entry, targets: dict[str, str]) -> Iterator[str]:
    if entry.title:
        level = {"header": "##", "section": "###"}.get(entry.kind, "####")
        yield f"{level} `{entry.title}`" if entry.kind == "item" else f"{level} {entry.title}"
    if entry.code:
        yield f"```c\n{entry.code}\n```"
    yield from (markdown_of(paragraph, targets) for paragraph in entry.paragraphs)
    errors = [markdown_of(error, targets) for error in entry.errors]
    if entry.kind == "item" and len(errors) == 1:
        yield f"**Errors:** {errors[0]}."
    elif errors:
        if entry.kind == "item":
            yield "**Errors:**"
        yield "\n".join(f"- {error}" for error in errors)


def page_of(entries: list[Entry]) -> str:
    targets = link_targets(entries)
    body = [part for entry in entries for part in parts_of(entry, targets)]
    return "\n\n".join([PREFACE, contents_of(entries, targets), *body]) + "\n"


if __name__ == "__main__":
    (DOCS / "reference.md").write_text(page_of(read_headers()))
