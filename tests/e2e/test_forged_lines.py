"""No name or text of a user's can begin a line of any command's output, or reach a terminal raw."""

import json
import shutil
import unicodedata
from pathlib import Path

import pytest

from support.exports import package
from support.harness import TEACHER, llmbatch, write_jsonl

FORGERY = "x\nforged\rforged\x1b[2J\x0bforged\x85forged\u2028forged\x9b\u202e"
MODEL, INPUT, OUTPUT = (f"{name} {FORGERY}" for name in ("model", "input", "output"))
RECORDS = [
    {"prompt": FORGERY, "id": FORGERY, FORGERY: FORGERY},
    {"messages": [{"role": FORGERY, "content": [{"type": FORGERY}]}]},
    {"prompt": "Once", "temperature": FORGERY},
]
GIVEN = ["--model", MODEL, "--max-reject-fraction", 1, INPUT]
JOB = [*GIVEN, "--device=cpu", "--max-tokens=2", "--stop", FORGERY, "-o", OUTPUT]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("forged")
    shutil.copytree(TEACHER, root / MODEL)
    write_jsonl(root / INPUT, RECORDS)
    return root, llmbatch(*JOB, cwd=root)


@pytest.fixture(autouse=True)
def _own_copy(finished, tmp_path):
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)


def assert_unforged(text):
    assert "forged" in text
    assert not any(line.lstrip().startswith("forged") for line in text.splitlines()), text
    assert not {unicodedata.category(c) for c in set(text) - {"\n", "\t"}} & {"Cc", "Cf", "Zl"}, (
        text
    )


def test_a_job(finished):
    assert_unforged(finished[1].stderr)
    assert "rejected input x\\nforged\\rforged\\x1b[2J" in finished[1].stderr


@pytest.mark.parametrize(
    ("status", "arguments"),
    [
        (2, [*JOB, "--seed=1"]),
        (2, [*JOB, FORGERY]),
        (2, [*JOB, f"--{FORGERY}"]),
        (2, [*JOB, "--task", FORGERY]),
        (2, [*JOB, "--model", FORGERY]),
        (2, ["status", FORGERY]),
        (1, ["doctor", "--device=cpu", "-o", f"{INPUT}/{FORGERY}"]),
        (0, ["plan", *GIVEN]),
        (0, ["prepare", *GIVEN, "-o", FORGERY]),
        (0, ["plan", "--json", *GIVEN]),
        (0, ["tokenize", "--text", *GIVEN]),
        (0, ["status", OUTPUT]),
        (0, ["status", "--rejects", OUTPUT]),
        (0, ["show", OUTPUT]),
        (0, ["show", "--record=1", OUTPUT]),
    ],
)
def test_a_command(status, arguments):
    result = llmbatch(*arguments, status=status)
    assert_unforged(result.stdout + result.stderr)
    if "--json" in arguments:
        assert json.loads(result.stdout)["first_rejects"][0]["file"] == INPUT


@pytest.mark.parametrize("command", ["verify", "status", "show"])
def test_a_fault_in_a_folder(command):
    Path(OUTPUT, "part-000000.h5").write_bytes(b"")
    assert_unforged(llmbatch(command, OUTPUT, status=1).stderr)


def test_the_python_commands():
    assert_unforged(package("report", OUTPUT, "-o", FORGERY))
    assert_unforged(package("export", OUTPUT, "--format=chat", "-o", FORGERY, status=2))
    assert_unforged(package("report", OUTPUT, FORGERY, status=2, wrapper=()))
