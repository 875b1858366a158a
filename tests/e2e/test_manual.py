"""--help, the manual page, the completion and docs/usage.md, against the table of options."""

import json
import re
import shlex

import pytest

from support.documents import PAGES, README, anchors, links
from support.harness import BUILD, ROOT, llmbatch, run, tool

COMMANDS = ["", "plan", "prepare", "tokenize", "doctor", "serve", "status", "verify", "show"]
USAGE = ROOT / "docs/usage.md"
PAGE = BUILD / "pages/llmbatch.1"


def dashed(name):
    return f"--{name}" if len(name) > 1 else f"-{name}"


@pytest.fixture(scope="module")
def table():
    options = [json.loads(line) for line in run([tool("option_table")]).stdout.splitlines()]
    for option in options:
        option["flags"] = [dashed(name) for name in (option["alias"], option["name"]) if name]
        option["title"] = f"{', '.join(option['flags'])} {option['placeholder']}".strip()
        default = f" [{option['default']}]" if option["default"] else ""
        option["entry"] = f"{option['title']} {option['help']}{default}"
    assert {command for option in options for command in option["commands"]} == set(COMMANDS)
    return options


def flags_of(options):
    return {flag for option in options for flag in option["flags"]} | {"--help", "--version"}


def long_flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def entries(text, indent):
    """The paragraphs that start with a flag at this indent, each on one line."""
    pattern = rf"^ {{{indent}}}-.*(?:\n {{{indent + 1},}}\S.*)*"
    return [" ".join(entry.split()) for entry in re.findall(pattern, text, re.MULTILINE)]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_the_options_of_its_command(table, command):
    text = llmbatch(*command.split(), "--help").stdout
    assert entries(text, 2) == [o["entry"] for o in table if command in o["commands"]]
    assert long_flags_in(text) <= flags_of(table)


def test_the_manual_page_lists_every_option_and_command(table):
    page = run(["groff", "-man", "-ww", "-Tutf8", "-P-cbou", "-rLL=300n", "-rIN=7n", PAGE])
    assert page.stderr == ""
    _, listed = page.stdout.split("\nOPTIONS\n")
    expected = []
    for option in table:
        in_job = "" in option["commands"]
        named = [c for c in option["commands"] if c not in COMMANDS[:5] or not in_job]
        scope = f" {'Also' if in_job else 'Only'} for {', '.join(named)}." if named else ""
        expected.append(option["entry"] + scope)
    assert entries(listed, 7)[2:] == expected
    assert long_flags_in(page.stdout) <= flags_of(table)
    assert re.findall(r"^ +llmbatch (\w*) ?\[OPTIONS\]", page.stdout, re.MULTILINE) == COMMANDS
    version = llmbatch("--version").stdout.partition(",")[0]
    assert version in page.stdout.splitlines()[-1]


def completions(*lines):
    """What bash is told for the last word of each line. Its own completions stand as -o NAME."""
    script = f"source {shlex.quote(str(BUILD / 'pages/completion.bash'))}\n"
    script += 'compopt() { [ "$2" = filenames ] || printf "%s " "$1$2"; }\n'
    for line in lines:
        words = ["llmbatch", *re.sub("=(?=.)", "= ", line.replace("=", " =")).split(" ")]
        script += f"COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}\n"
        script += f"_llmbatch llmbatch {shlex.quote(words[-1].strip('='))}\n"
        script += 'echo "${COMPREPLY[*]}"\n'
    return [set(line.split()) for line in run(["bash", "-uc", script]).stdout.splitlines()]


def test_the_completion_offers_the_flags_of_each_command(table):
    offered = completions(*(f"{command} -".lstrip() for command in COMMANDS))
    assert offered == [flags_of(o for o in table if c in o["commands"]) for c in COMMANDS]


def test_the_completion_offers_each_options_words(table):
    valued = [(flag, o["placeholder"]) for o in table for flag in o["flags"] if o["placeholder"]]
    offered = completions(*(f"{flag} " for flag, _ in valued))
    for (flag, placeholder), words in zip(valued, offered, strict=True):
        choices = {word for word in placeholder.split("|") if word.islower()}
        assert words - {"-odefault", "-odirnames"} == choices, flag


def test_the_completion_follows_the_line(tmp_path):
    (tmp_path / "ples.jsonl").touch()
    expected = {
        "pl": {"plan", "ples.jsonl", "-odefault"},
        "--chat ver": {"verify", "-odefault"},
        "--device c": {"cuda", "cpu"},
        "--device=cp": {"cpu"},
        "--store=": {"float16", "float32"},
        "--chat=f": {"false"},
        "--model ": {"-odirnames"},
        "--config=": {"-odefault"},
        "--seed ": set(),
        "verify ": {"-odirnames"},
        "--threads=2 verify --max-": {"--max-reject-fraction"},
        "-o status --rej": set(),
        "in.jsonl sh": {"-odefault"},
        "doctor ": set(),
    }
    assert dict(zip(expected, completions(*expected), strict=True)) == expected


def test_the_usage_page_gives_every_option_with_its_default(table):
    rows = re.findall(r"^\| (`-.*?) \|(.*?)\|", USAGE.read_text(), re.MULTILINE)
    stated = {title.replace("`", "").replace("\\|", "|"): text.strip() for title, text in rows}
    assert sorted(stated) == sorted(option["title"] for option in table)
    assert len(rows) == len(table)
    for option in table:
        default = stated[option["title"]]
        if option["default"]:
            assert default == option["default"], option["title"]
        else:
            assert not re.fullmatch(r"[\d.]+", default), option["title"]
    assert long_flags_in(USAGE.read_text()) - flags_of(table) <= {
        "--gpus-per-node",
        "--exclusive",
        "--mem",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and (
            not target.exists() or (anchor and anchor not in anchors(target))
        ):
            broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    linked = {(ROOT / link.partition("#")[0]) for link in links(README)}
    assert set(PAGES) - {README} <= linked
