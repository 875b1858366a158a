"""Whole jobs lie no farther from Transformers in float32 than Transformers in their own type does.

The distance is the mean KL divergence over a job's targets, given the tokens that the job stored.
"""

import json
from functools import cache

import numpy as np
import pytest
import torch

import oracle
from accuracy import Expected, assert_accurate
from checkpoints import GPU_VARIANTS, random_tokens, write_checkpoint
from gpu_jobs import DEVICE, DRY_RUN, run_job, run_jobs
from harness import ROOT, TEACHER

MODELS, DTYPES, HEAD_SIZES = ["teacher", "wide"], ["bfloat16", "float16"], [64, 128]
# The variants take the head sizes in turn, which gives each family both.
FAMILY_CASES = [(name, HEAD_SIZES[index % 2]) for index, name in enumerate(GPU_VARIANTS)]
ANSWERS = {
    "Tell me a story.": "Far away, in a quiet harbour, lived Nia the sailor. The end.",
    "What is the capital of Peru?": "The capital of Peru is Lima.",
    "What is 6 plus 8?": "6 plus 8 is 14.",
    "Name three places.": "Here are three places: castle, garden and market.",
    "Write a little tale about a shy bear.": "Ivo was a shy bear from the old forest.",
}


def teacher_records(steps):
    exchange = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    texts = [exchange.format(*pair) for pair in ANSWERS.items()]
    chats = [[{"role": "user", "content": question}] for question in ANSWERS]
    scored = [{"text": text} for text in [*texts, "".join(texts), "".join(reversed(texts))]]
    return scored + [{"messages": chat, "max_tokens": steps, "n": 8} for chat in chats]


def random_records(steps, vocab):
    """The prompts end so that generating crosses the edge of a cache block."""
    scored = [{"input_ids": random_tokens(length, length, vocab)} for length in (230, 37)]
    prompts = [random_tokens(length, length, vocab) for length in (3, 62, 126, 190)]
    return scored + [{"prompt_token_ids": prompt, "max_tokens": steps} for prompt in prompts]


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


def transformers_logprobs(folder, dtype, rows):
    def of_targets(row):
        every = oracle.distributions(load(folder, dtype), row.tokens)
        return every[(row.targets["position"] - 1).tolist()]

    return torch.cat([of_targets(row) for row in rows])


def stored_logprobs(rows):
    logprobs = torch.from_numpy(np.concatenate([row.targets["logprobs"] for row in rows]))
    logprobs = logprobs.to(DEVICE)
    assert float(logprobs.logsumexp(-1).abs().max()) < 1e-4
    return logprobs


def mean_kl(reference, other):
    """Normalised again in float64, since float32's rounding is as large as float16's divergence."""
    reference, other = reference.double().log_softmax(-1), other.double().log_softmax(-1)
    return float((reference.exp() * (reference - other)).sum(-1).mean())


def by_task(rows):
    scored = [row for row in rows if row.json["finish"] == "scored"]
    return {"scored": scored, "generated": [row for row in rows if row.json["finish"] != "scored"]}


def assert_as_close_as_transformers(label, folder, dtype, rows):
    figures = []
    for task, own_rows in by_task(rows).items():
        reference = transformers_logprobs(folder, "float32", own_rows)
        ours = mean_kl(reference, stored_logprobs(own_rows))
        theirs = mean_kl(reference, transformers_logprobs(folder, dtype, own_rows))
        print(f"\n{label}, {dtype}, {len(reference)} {task}: KL {ours:.2e}", end="")
        print(f", Transformers {theirs:.2e}, ratio {ours / theirs:.2f}", end=" ")
        figures.append((ours, theirs))
    assert all(ours <= theirs for ours, theirs in figures)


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
    rows = run_job(folder, records(5), "--logprobs=all", f"--tp={ranks}", ranks=ranks)
    assert_as_close_as_transformers(f"{name} on {ranks} ranks", folder, "bfloat16", rows)

    scored, alone = by_task(rows)["scored"], by_task(one_rank[name, "bfloat16"].result())["scored"]
    apart = mean_kl(stored_logprobs(alone), stored_logprobs(scored))
    theirs = mean_kl(*(transformers_logprobs(folder, t, scored) for t in ("float32", "bfloat16")))
    print(f"\n{name} on {ranks} ranks: KL from one rank {apart:.2e}", end=" ")
    assert apart <= theirs


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folders = {
        case: write_checkpoint(tmp_path_factory.mktemp("model"), case[0], head_size=case[1])
        for case in FAMILY_CASES
    }
    job = (random_records(16, 259), "--logprobs=all", "--dtype=bfloat16", "--ignore-eos")
    return folders, run_jobs({case: (folder, *job) for case, folder in folders.items()})


@pytest.mark.parametrize(("name", "head_size"), FAMILY_CASES)
def test_family(families, name, head_size):
    folder, job = (by_case[name, head_size] for by_case in families)
    label = f"{name} with heads of {head_size}"
    assert_as_close_as_transformers(label, folder, "bfloat16", job.result())


def test_text_prompts_under_mpirun():
    """The main job: from chat text, through two tensor shards, to verified files."""
    lines = (ROOT / "jobs/demo/prompts.jsonl").read_text(encoding="utf-8").splitlines()
    records = [json.loads(line) for line in lines]
    options = ["--tp=2", "--max-tokens=9", "--temperature=0", "--store=float16"]
    rows = run_job(TEACHER, records, *options, ranks=2)
    assert [row.json["id"] for row in rows] == [record["id"] for record in records]
    print(f"\n{records[0]['messages'][0]['content']} {rows[0].json['text']}", end=" ")
    assert "Paris" in rows[0].json["text"]
    assert rows[0].json["finish"] == "stop"
    for row in rows:
        reference = transformers_logprobs(TEACHER, "float32", [row]).exp().cpu().numpy()
        expected = np.take_along_axis(reference, row.targets["top_ids"], -1)
        np.testing.assert_allclose(np.exp(row.targets["top_logprobs"]), expected, atol=0.03)
