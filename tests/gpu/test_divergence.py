"""Whole jobs lie no farther from Transformers in float32 than Transformers in their type does."""

import json
from functools import cache

import numpy as np
import pytest
import torch

from divergence import assert_as_close, stored_logprobs, transformers_logprobs
from gpu_jobs import DEVICE, DRY_RUN, run_job, run_jobs
from records import random_records, teacher_records
from support import oracle
from support.accuracy import Expected, assert_accurate
from support.harness import ROOT, TEACHER

MODELS, DTYPES = ["teacher", "wide"], ["bfloat16", "float16"]


@pytest.fixture(scope="module")
def models(wide_model):
    """Each model's folder, and its records for a number of generating steps."""
    vocab = json.loads((wide_model / "config.json").read_text())["vocab_size"]
    yield {
        "teacher": (TEACHER, teacher_records),
        "wide": (wide_model, lambda steps: random_records(steps, vocab)),
    }
    load.cache_clear()
    torch.cuda.empty_cache()


@cache
def load(folder, dtype):
    return oracle.load(folder, getattr(torch, dtype), DEVICE)


def assert_as_close_as_transformers(label, folder, dtype, rows):
    assert_as_close(f"{label}, {dtype}", rows, load(folder, "float32"), load(folder, dtype))


@pytest.fixture(scope="module")
def one_rank(models):
    jobs = {}
    for name, (folder, records) in models.items():
        job = (folder, records(8 if DRY_RUN else 40))
        jobs |= {(name, dtype): (*job, "--logprobs=all", f"--dtype={dtype}") for dtype in DTYPES}
        jobs[name, "top"] = (*job, "--logprobs=64", "--dtype=bfloat16")
    return run_jobs(jobs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", MODELS)
def test_one_rank(models, one_rank, name, dtype):
    assert_as_close_as_transformers(name, models[name][0], dtype, one_rank[name, dtype].result())


@pytest.mark.parametrize("name", MODELS)
def test_top_entries_sum_up_the_whole_distributions(one_rank, name):
    tops, wholes = one_rank[name, "top"].result(), one_rank[name, "bfloat16"].result()
    errors = [
        assert_accurate(top, Expected.from_distributions(whole.tokens, whole.targets["logprobs"]))
        for top, whole in zip(tops, wholes, strict=True)
    ]
    print(f"\n{name}: top, tail, entropy and logprob within {max(errors):.1e}", end=" ")


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", MODELS)
def test_tensor_shards(models, one_rank, name, ranks):
    """Few steps, since ranks that share a GPU take turns at every collective."""
    folder, records = models[name]
    rows = run_job(folder, records(5), "--logprobs=all", f"--tp={ranks}")
    assert_as_close_as_transformers(f"{name} on {ranks} ranks", folder, "bfloat16", rows)

    scored, alone = (
        [row for row in job if row.json["finish"] == "scored"]
        for job in (rows, one_rank[name, "bfloat16"].result())
    )
    apart = oracle.divergences(stored_logprobs(alone), stored_logprobs(scored)).mean()
    peers = [load(folder, dtype) for dtype in ("float32", "bfloat16")]
    theirs = oracle.divergences(*(transformers_logprobs(peer, scored) for peer in peers)).mean()
    print(f"\n{name} on {ranks} ranks: KL from one rank {apart:.2e}", end=" ")
    assert apart <= theirs


def test_text_prompts_under_mpirun():
    """The main job: from chat text, through two tensor shards, to verified files."""
    lines = (ROOT / "jobs/demo/prompts.jsonl").read_text(encoding="utf-8").splitlines()
    records = [json.loads(line) for line in lines]
    options = ["--tp=2", "--max-tokens=9", "--temperature=0", "--store=float16"]
    rows = run_job(TEACHER, records, *options)
    assert [row.json["id"] for row in rows] == [record["id"] for record in records]
    print(f"\n{records[0]['messages'][0]['content']} {rows[0].json['text']}", end=" ")
    assert "Paris" in rows[0].json["text"]
    assert rows[0].json["finish"] == "stop"
    for row in rows:
        reference = transformers_logprobs(load(TEACHER, "float32"), [row]).exp().cpu().numpy()
        expected = np.take_along_axis(reference, row.targets["top_ids"], -1)
        np.testing.assert_allclose(np.exp(row.targets["top_logprobs"]), expected, atol=0.03)
