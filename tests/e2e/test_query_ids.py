"""--query-ids, against the whole distribution, which test_accuracy.py holds to Transformers."""

import shutil

import numpy as np
import pytest

from llmbatch import Dataset
from support import queries
from support.checkpoints import random_tokens, write_checkpoint
from support.exports import export, read_export
from support.harness import llmbatch, read_rejects, read_rows, write_jsonl

ASKED = queries.records(261)
QUERIES = [f"--query-ids={queries.COUNT}", "--logprobs=3"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "llama3")


def score(model, records, *options, status=0):
    shutil.rmtree("out", ignore_errors=True)
    job = ["--model", model, "--device=cpu", "--threads=1", "-o", "out", *options]
    said = llmbatch(*job, write_jsonl("in.jsonl", records), status=status).stderr
    llmbatch("verify", "--max-reject-fraction=1", "out")
    return read_rows("out"), said


@pytest.mark.parametrize(("shards", "store"), [(1, "float16"), (3, "float32")])
def test_each_is_its_entry_of_the_whole_distribution(model, shards, store):
    options = [f"--tp={shards}", f"--workers-per-device={shards}", f"--store={store}"]
    dense, said = score(model, ASKED, "--logprobs=all", *options)
    assert '"query_ids" had no effect in 3 records' in said
    rows, said = score(model, ASKED, *QUERIES, "--draws=3", "--max-num-batched-tokens=40", *options)
    queries.assert_answered(rows, dense, ASKED)
    assert '"--query-ids" had no effect in 2 records' in said
    export("parquet", "out")
    for row, read, exported in zip(rows, Dataset("out"), read_export(), strict=True):
        for name in ("query_ids", "query_logprobs"):
            np.testing.assert_array_equal(read[name], row.targets[name], strict=True)
            np.testing.assert_array_equal(exported[name], row.targets[name])


@pytest.mark.parametrize("way", ["--truncate", "--split-long --split-overlap=4"])
def test_lists_stay_with_their_targets_in_a_long_row(model, way):
    tokens = random_tokens(50)
    record = {"input_ids": tokens, "query_ids": [[token] for token in tokens[1:]]}
    rows, _ = score(
        model, [record], *QUERIES, "--store=float32", "--max-model-len=20", *way.split()
    )
    assert len(rows) == (1 if way == "--truncate" else 3)
    for row in rows:
        np.testing.assert_array_equal(row.targets["query_logprobs"][:, 0], row.targets["logprob"])


def test_bad_lists_name_their_cause(model):
    causes = [
        ([[1]], "1 lists for 2 targets"),
        ([[1]] * 3, "3 lists for 2 targets"),
        ([1, 2], "query_ids[0] is 1, but each target takes a list"),
        ([[], [0] * 6], "query_ids[1] has 6 ids, and --query-ids is 5"),
        ([[], [0, 261]], "query_ids[1][1] is 261"),
        ("q7", "a list with a list for each target"),
    ]
    records = [{"input_ids": [5, 6, 7], "query_ids": lists} for lists, _ in causes]
    score(model, [*records, ASKED[0]], *QUERIES, status=3)
    for (_, cause), reject in zip(causes, read_rejects("out"), strict=True):
        assert cause in reject["reason"]
    other = llmbatch("--model", model, "-o", "out", "--logprobs=3", "in.jsonl", status=2)
    assert "--query-ids is off and was 5" in other.stderr
