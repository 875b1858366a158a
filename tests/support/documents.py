"""Reads the Markdown of README.md and docs/."""

import re

from support.harness import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code_blocks(page, language):
    return [code for named, code in _FENCED.findall(page.read_text()) if named == language]


def prose(page):
    return _FENCED.sub("", page.read_text())


def readme_commands():
    """The README's shell commands, in order and with their comments."""
    text = "".join(code_blocks(README, "sh")).replace("\\\n", "")
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    return re.findall(r"\]\(([^)\s]+)[^)]*\)", text)


def anchors(page):
    """As GitHub makes them from the headings."""
    found = []
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        found.append(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-"))
    return {
        f"{name}-{found[:n].count(name)}" if name in found[:n] else name
        for n, name in enumerate(found)
    }
