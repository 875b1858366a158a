"""An output folder as a job's input, against the same rows given as token ids."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support.checkpoints import TOKEN_COUNT, write_checkpoint
from support.harness import (
    TEACHER,
    assert_same_output,
    llmbatch,
    part_paths,
    read_rejects,
    read_rows,
    write_jsonl,
)
from support.small_jobs import mixed_records

COUNT = 3
ASKING = [f"--query-ids={COUNT}"]


def run_job(model, output, *words, status=0):
    job = ["--model", model, "--device=cpu", "--threads=1", "--logprobs=4", "-o", output]
    return llmbatch(*job, "--max-reject-fraction=0.5", *words, status=status).stderr


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("teacher"), "llama3", seed=1)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """Its head is padded further than the teacher's, with ids that its rows never hold."""
    folder = tmp_path_factory.mktemp("student")
    model = write_checkpoint(folder / "model", "qwen3", vocab_size=300)
    bias = {"logit_bias": dict.fromkeys(range(TOKEN_COUNT, 300), -100)}
    records = [record | bias | {"note": n} for n, record in enumerate(mixed_records(12))]
    return model, write_jsonl(folder / "rows.jsonl", records), "--part-rows=5"


@pytest.fixture(scope="module")
def written(student):
    model, *words = student
    run_job(model, model.parent / "written.logprobs", *words)
    return model.parent / "written.logprobs"


def as_records(rows, count=COUNT):
    for row in rows:
        labels = np.full_like(row.tokens, -100)
        labels[row.targets["position"]] = row.tokens[row.targets["position"]]
        best = row.targets["top_ids"][:, :count]
        lists = {
            "input_ids": row.tokens,
            "labels": labels,
            "query_ids": np.where(best < 261, best, -1),
        }
        yield {name: values.tolist() for name, values in lists.items()}


def assert_same_targets(rows, others):
    assert rows
    for row, other in zip(rows, others, strict=True):
        np.testing.assert_array_equal(row.tokens, other.tokens)
        np.testing.assert_equal(row.targets, other.targets)


@pytest.mark.parametrize(
    "options",
    [
        "--part-rows=4",
        "--tp=2 --workers-per-device=2",
        "--max-model-len=8 --truncate",
        "--max-model-len=8 --split-long",
    ],
)
def test_rows_are_scored_at_their_targets_and_best_ids(teacher, written, options):
    sources = read_rows(written)
    assert any((row.targets["top_ids"][:, :COUNT] >= 261).any() for row in sources)
    run_job(teacher, "out", written, *ASKING, *options.split())
    run_job(
        teacher, "ids", write_jsonl("ids.jsonl", as_records(sources)), *ASKING, *options.split()
    )
    llmbatch("verify", "--max-reject-fraction=0.5", "out")
    assert_same_targets(read_rows("out"), read_rows("ids"))
    assert len(read_rejects("out")) == len(read_rejects("ids"))


def test_a_row_keeps_its_id_and_fields_and_says_where_it_came_from(teacher, written):
    llmbatch("--model", teacher, "--device=cpu", "--targets=all", *ASKING, written)
    job_id = json.loads((written / "manifest.json").read_text())["job_id"]
    sources = read_rows(written)
    assert {source.sample for source in sources} == {0, 1}
    for n, (row, source) in enumerate(
        zip(read_rows("written.scored.logprobs"), sources, strict=True)
    ):
        details = dict(source.json)
        assert (row.record, row.json["id"]) == (n, details.pop("id"))
        assert row.prompt_length == source.prompt_length
        extra = details.pop("extra")
        details |= {"job_id": job_id, "record": source.record, "sample": source.sample}
        assert row.json["extra"] == extra | {"llmbatch_source": details}
        asked = np.full((len(row.tokens) - 1, COUNT), -1)
        asked[source.targets["position"] - 1] = next(as_records([source]))["query_ids"]
        np.testing.assert_array_equal(row.targets["query_ids"], asked)


def test_the_best_ids_of_whole_distributions(teacher, student, written):
    run_job(student[0], "dense", *student[1:], "--logprobs=all", "--store=float32")
    run_job(teacher, "out", "dense", *ASKING)
    for row, record in zip(read_rows("out"), as_records(read_rows(written)), strict=True):
        assert row.targets["query_ids"].tolist() == record["query_ids"]


def test_ranks_shares_and_a_moved_folder_make_the_same_job(teacher, written):
    options = [*ASKING, "--part-rows=4"]
    run_job(teacher, "whole", written, *options)
    run_job(teacher, "out", written, *options, "--shard=1/2")
    shutil.copytree(written, "moved")
    job = ["--model", teacher, "--device=cpu", "--threads=1", "--logprobs=4", "-o", "out"]
    llmbatch(*job, *options, "moved", ranks=2)
    assert_same_output("out", "whole")


def test_a_folder_of_the_release_beside_a_file():
    old = Path(__file__).with_name("format-1") / "out"
    run_job(TEACHER, "out", old, write_jsonl("more.jsonl", [{"input_ids": [5, 6]}]))
    *rows, last = read_rows("out")
    assert last.tokens.tolist() == [5, 6]
    for row, source in zip(rows, read_rows(old), strict=True):
        np.testing.assert_array_equal(row.tokens, source.tokens)
        np.testing.assert_allclose(row.targets["logprob"], source.targets["logprob"], atol=1e-4)


def test_tokenizers_must_agree_on_each_of_the_folders_ids(teacher, written):
    run_job(TEACHER, "larger", written)
    assert "it has 958 tokens, and the teacher's only 259" in run_job(
        teacher, "out", "larger", status=2
    )
    path = Path(shutil.copytree(teacher, "other"), "tokenizer.json")
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    assert "which has another tokenizer" in run_job("other", "out", written, status=2)
    assert not Path("out").exists()


def test_what_else_is_refused(teacher, written):
    shutil.copytree(written, "copy")
    for words, cause in [
        (["copy", "--query-ids=5"], "has only the best 4 of each target"),
        (["copy", "--task=generate"], "can only be scored"),
        (["copy", "--overwrite", "-o", "copy/"], "is both an input and the output"),
        ([part_paths("copy")[0]], "name its folder"),
    ]:
        assert cause in run_job(teacher, "out", *words, status=2)
    assert_same_output("copy", written)
    last = part_paths("copy")[-1]
    last.write_bytes(last.read_bytes()[:-100])
    assert str(last) in run_job(teacher, "out", "copy", status=2)
    last.unlink()
    assert "the output of an unfinished job" in run_job(teacher, "out", "copy", status=2)
