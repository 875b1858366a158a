"""show prints what is stored, aligned, and safe for a terminal."""

import re
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from made_up_output import write_output
from support.harness import TEACHER, llmbatch, read_rows, write_jsonl


def table(text):
    """The lines of targets."""
    return [line for line in text.split("\n") if re.match(r" {0,5}\d+  ", line)]


def columns(text):
    return sum(1 + (unicodedata.east_asian_width(character) == "W") for character in text)


@pytest.mark.parametrize("top", [2, 5, "all"])
def test_a_record_shows_its_stored_values(top):
    rows = [row for row in write_output("out", top=top) if row.record == 5]
    shown = llmbatch("show", "out", "--record", 5)
    assert "shown as ids" in shown.stderr
    assert 'record 5, sample 1, id "r5\\u001B" (données/in.jsonl:6)' in shown.stdout
    expected = []
    for row in rows:
        targets = row.targets
        for i, position in enumerate(targets["position"]):
            words = [str(position), f"#{row.tokens[position]}"]
            words += [f"{targets[name][i]:.3f}" for name in ("logprob", "entropy")]
            logprobs = targets["logprobs" if top == "all" else "top_logprobs"][i].astype("f8")
            for entry in np.argsort(-logprobs, kind="stable")[:3]:
                token = entry if top == "all" else targets["top_ids"][i, entry]
                words += [f"{np.exp(logprobs[entry]):.1%}", f"#{token}"]
            expected.append(words)
    assert [line.split() for line in table(shown.stdout)] == expected


def test_without_a_record_the_first_rows_are_shortened():
    write_output("out", length=30)
    Path("out/part-000000.h5").unlink()
    shown = llmbatch("show", "out").stdout
    assert re.findall(r"^record (\d+)", shown, re.MULTILINE) == ["4", "5", "5"]
    assert len(table(shown)) == 3 * 12
    assert "16 more; --record 4 shows all" in shown


def test_a_record_without_rows_is_explained():
    write_output("out")
    assert llmbatch("show", "out", "--record", 6).stdout == (
        "record 6 (données/in.jsonl:7) is a reject: not JSON: \\x1b[31m\\x7f\\u009b\\u202e\n"
    )
    assert "no record 10" in llmbatch("show", "out", "--record", 10, status=2).stderr
    Path("out/part-000001.h5").unlink()
    assert "part 1 is missing" in llmbatch("show", "out", "--record", 4, status=1).stderr


def test_a_job_is_shown_with_its_tokenizer_wherever_that_is():
    shutil.copytree(TEACHER, "teacher")
    record = {"prompt": 'Say "\\n" \x1b[2J 猫\n', "completion": "the cat\n猫\x07\u202e sat"}
    write_jsonl("in.jsonl", [record])
    llmbatch("--model", "teacher", "-o", "out", "in.jsonl")
    shown = llmbatch("show", "out", "--record", 0)
    assert shown.stderr == ""
    assert 'Say \\"\\\\n\\" \\x1b[2J 猫\\n"' in shown.stdout
    assert shown.stdout.replace("\n", "").isprintable()
    lines = table(shown.stdout)
    assert len(lines) == len(read_rows("out")[0].targets["position"])
    assert '"\\x07"' in shown.stdout
    for line in lines:
        percent_signs = [columns(line[: m.end()]) for m in re.finditer(r"\d\.\d%", line)]
        assert percent_signs == [47, 67, 87]

    Path("teacher").rename("moved")
    assert "shown as ids" in llmbatch("show", "out").stderr
    assert llmbatch("show", "out", "--record", 0, "--model", "moved").stdout == shown.stdout


def test_the_tokenizer_of_another_model_is_not_used():
    write_output("out", tokenizer={"size": 50})
    shown = llmbatch("show", "out", env={"LLMBATCH_MODEL": TEACHER})
    assert "the job's had 50" in shown.stderr
    assert {line.split()[1][0] for line in table(shown.stdout)} == {"#"}
