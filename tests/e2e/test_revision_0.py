"""Folders that version 0.1.0 began, on records that it misread. Never make them again.

Each has the first of two parts, and the second part's records repeat the first's.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from support import unrounded_gemma
from support.harness import (
    TEACHER,
    assert_same_rows,
    llmbatch,
    read_rejects,
    read_rows,
    write_jsonl,
)
from support.model_folders import add_adapter, write_base_like_model
from support.small_jobs import only_error

STORED = Path(__file__).parent / "revision-0"
COMMON = ["--model", "model", "--device", "cpu", "--logprobs", 1, "--temperature", 0]
MISREAD = [*COMMON, "--max-tokens", 16, "--max-reject-fraction", 0.3, "--part-rows", 7]
REFUSED = [*COMMON, "--max-tokens", 2, "--field", "completion=anwser", "--stop", "x" * 1025]


@pytest.fixture(autouse=True)
def model(tmp_path, _work_in_own_folder):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    return write_base_like_model("model")


def resume_misread(**options):
    return llmbatch(*MISREAD, "-o", "misread", "misread.jsonl", **options).stderr


def warnings_of_age(stderr):
    return re.findall("warning: .*(?:earlier llmbatch|as it was begun).*", stderr)


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_remaining_parts_are_those_of_a_new_job_and_the_warning_says_so(ranks):
    end_token, rows = warnings_of_age(resume_misread(ranks=ranks))
    assert "eos_token (id 2). Those in the remaining parts end there" in end_token
    # A weight of 0, Dolly's fields, an answer past the end token, and parts with `value`.
    assert "Of 7 finished records that were read again, 4 would give other tokens" in rows
    assert "misread.jsonl, line 2" in rows and "remaining ones are read the corrected way" in rows
    llmbatch("verify", "misread", "--max-reject-fraction", 0.3)

    fresh = llmbatch(*MISREAD, "-o", "fresh", "misread.jsonl").stderr
    assert (
        "earlier llmbatch" not in fresh + llmbatch(*MISREAD, "-o", "fresh", "misread.jsonl").stderr
    )
    later = [row for row in read_rows("fresh") if row.record >= 7]
    assert_same_rows(read_rows("misread"), read_rows(STORED / "misread") + later)
    assert [reject["record"] for reject in read_rejects("misread")] == [4, 5, 12]


def test_removing_the_finished_parts_mends_the_folder():
    Path("misread/part-000000.h5").unlink()
    _, rows = warnings_of_age(resume_misread())
    # In each part: a weight of 0, Dolly's fields, and parts with `value`.
    assert "remaining parts have 6 records that it may have misread" in rows
    assert "first misread.jsonl, line 2" in rows and "Remove" not in rows
    assert "None of its own is among them" in resume_misread()
    llmbatch(*MISREAD, "-o", "fresh", "misread.jsonl")
    assert_same_rows(read_rows("misread"), read_rows("fresh"))


def test_what_would_refuse_a_new_job_is_a_warning(model):
    stderr = llmbatch(*REFUSED, "-o", "refused", "refused.jsonl").stderr
    assert "a new job would be refused: --field completion=anwser" in stderr
    first, second = read_rows("refused")
    assert first.tokens.tolist() == second.tokens.tolist()
    llmbatch(*REFUSED, "-o", "fresh", "refused.jsonl", status=2)

    add_adapter(model)
    assert re.search("a new job would be refused: .* LoRA adapter", resume_misread())
    replacing = [*MISREAD, "--seed", 1, "--overwrite", "-o", "misread", "misread.jsonl"]
    assert "LoRA adapter" in only_error(llmbatch(*replacing, status=2).stderr)
    assert len(list(Path("misread").glob("part-*"))) == 2


def test_a_folder_whose_rows_read_the_same_gets_no_warning():
    shutil.copytree(STORED.with_name("format-1"), "plain")
    Path("plain/out/part-000001.h5").unlink()
    job = "--logprobs 8 --mass 0.999 --draws 4 --kd-temperatures 2 --max-tokens 16 --device cpu"
    arguments = ["--model", TEACHER, *job.split(), "-o", "out", "rows.jsonl"]
    stderr = llmbatch(*arguments, cwd="plain", status=3).stderr
    assert "None of its own is among them" in stderr and not warnings_of_age(stderr)


def test_gemmas_embedding_scale_stays_unrounded_in_all_that_adds_to_such_a_folder():
    job = ["--model", unrounded_gemma.write_model("gemma"), "--device=cpu"]
    job += unrounded_gemma.OPTIONS

    def rounds(folder, records, *options):
        said = llmbatch(*job, *options, "-o", folder, write_jsonl("in.jsonl", records)).stderr
        model = json.loads(Path(folder, "manifest.json").read_text())["model"]
        assert ("did not round" in said) != ("rounds_embedding_scale" in model)
        return model.get("rounds_embedding_scale", False)

    more = [{"input_ids": [5, 6, 7]}]
    assert not rounds(unrounded_gemma.begin_folder("old"), unrounded_gemma.RECORDS)
    assert not rounds("grown", more, "--after", "old")
    assert rounds("old", more, "--overwrite")
