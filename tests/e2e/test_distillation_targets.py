"""--mass, --draws and --kd-temperatures, against Transformers' distributions and the job's own."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.accuracy import TOLERANCE, log_sum_exp
from support.checkpoints import random_tokens, write_checkpoint
from support.harness import (
    TEACHER,
    assert_same_rows,
    h5py,
    llmbatch,
    part_paths,
    read_rows,
    write_jsonl,
)

EXPECTED = Path(__file__).with_name("expected") / "logprobs.npz"
TEMPERATURES = [0.5, 1, 2, 8]
TEXTS = ["What is the capital of France? It is Paris.", "Once upon a time there was a small cat."]
EVERYTHING = ["--logprobs=20", "--mass=0.9", "--draws=30", "--kd-temperatures=0.5,1,2,8"]


@pytest.fixture(scope="module")
def score(tmp_path_factory):
    inputs = write_jsonl(tmp_path_factory.mktemp("in") / "in.jsonl", [{"text": t} for t in TEXTS])

    def rows(*options, ranks=None):
        output = tmp_path_factory.mktemp("job") / "out"
        common = ["--model", TEACHER, "--device=cpu", "--threads=1", "--store=float32"]
        llmbatch(*common, *options, inputs, "-o", output, ranks=ranks)
        llmbatch("verify", output)
        return read_rows(output)

    return rows


def column(rows, name):
    return np.concatenate([row.targets[name] for row in rows])


@pytest.fixture(scope="module")
def dense(score):
    return column(score("--logprobs=all"), "logprobs").astype(np.float64)


@pytest.mark.parametrize("shards", [1, 3])
def test_each_agrees_with_the_whole_distribution(score, dense, shards):
    rows = score(*EVERYTHING, "--tp", shards, ranks=shards)
    ids, values = column(rows, "top_ids"), column(rows, "top_logprobs")
    ranked = -np.sort(-dense)
    wanted = np.minimum((np.exp(ranked).cumsum(-1) < 0.9).sum(-1) + 1, 20)
    assert {1, 20} < set(wanted), "the rows must have peaked and flat targets"
    kept = np.arange(20) < wanted[:, None]
    np.testing.assert_array_equal(ids == -1, ~kept)
    np.testing.assert_allclose(values, np.where(kept, ranked[:, :20], -np.inf), 0, 1e-4)
    tails = [log_sum_exp(row[count:]) for row, count in zip(ranked, wanted, strict=True)]
    np.testing.assert_allclose(column(rows, "tail_logprob"), tails, 0, 1e-4)

    draws = column(rows, "draw_ids")
    assert draws.shape == (len(dense), 30)
    assert (np.diff(draws) >= 0).all()
    drawn = np.take_along_axis(dense, draws, -1)
    np.testing.assert_allclose(column(rows, "draw_logprobs"), drawn, 0, 1e-4)
    normalizers = np.column_stack([log_sum_exp(dense / t) for t in TEMPERATURES])
    np.testing.assert_allclose(column(rows, "log_normalizer"), normalizers, 0, 1e-4)


@pytest.mark.parametrize("shards", [1, 2])
def test_draws_and_normalisers_match_transformers(shards):
    """Every completion's first target has one distribution: the one that test_sampling.py draws
    from. The filters on sampling must not reach it."""
    with np.load(EXPECTED) as arrays:
        odds = arrays["sampling"][0].astype(np.float64)
    llmbatch(
        *("--model", write_checkpoint("model", "llama2"), "--device=cpu", "--tp", shards),
        *("--max-tokens=1", "-n", 200, "--top-k=2", "--temperature=0.5", "--logprobs=1"),
        *("--draws=1024", "--kd-temperatures=0.5,1,2,8"),
        write_jsonl("in.jsonl", [{"prompt_token_ids": [40]}]),
        ranks=shards,
    )
    rows = read_rows("in.logprobs")
    normalizers = [log_sum_exp(np.log(odds) / t) for t in TEMPERATURES]
    np.testing.assert_allclose(rows[0].targets["log_normalizer"][0], normalizers, 0, TOLERANCE)
    counts = np.bincount(column(rows, "draw_ids").ravel(), minlength=len(odds))
    expected = odds * counts.sum()
    common = expected > 10
    assert common.sum() > 50
    # Pearson's statistic, within 4.5 deviations on both sides: too even would mean dependent draws.
    statistic = ((counts - expected) ** 2 / expected)[common].sum()
    assert abs(statistic - common.sum()) < 4.5 * np.sqrt(2 * common.sum())


def test_they_change_nothing_else_and_the_seed_changes_only_draws():
    records = [{"prompt_token_ids": random_tokens(5, seed)} for seed in range(3)]
    job = ["--model", write_checkpoint("model"), "--device=cpu", "--max-tokens=6", "--logprobs=5"]
    job += [write_jsonl("in.jsonl", [*records, {"input_ids": random_tokens(9, 3)}])]
    llmbatch(*job, "-o", "plain")
    llmbatch(*job, "--draws=9", "--kd-temperatures=2", "-o", "more")
    llmbatch(*job, "--draws=9", "--seed=1", "-o", "reseeded")
    more, reseeded = read_rows("more"), read_rows("reseeded")[-1].targets
    assert (reseeded["draw_ids"] != more[-1].targets["draw_ids"]).any()
    assert (reseeded["top_logprobs"] == more[-1].targets["top_logprobs"]).all()
    for row in more:
        assert row.targets.pop("draw_logprobs").dtype == np.float16
        del row.targets["draw_ids"], row.targets["log_normalizer"]
    assert_same_rows(more, read_rows("plain"))


def test_the_folder_records_them_and_refuses_others():
    job = ["--model", TEACHER, "--device=cpu", write_jsonl("in.jsonl", [{"text": TEXTS[0]}])]
    Path("job.json").write_text(json.dumps({"kd_temperatures": [2, 0.7], "mass": 0.5, "draws": 3}))
    llmbatch(*job, "--config=job.json")
    with h5py.File(part_paths("in.logprobs")[0]) as part:
        assert part.attrs["kd_temperatures"].tolist() == [2, 0.7]
    llmbatch(*job, "--kd-temperatures=2.0, 0.7", "--mass=.5", "--draws=3")
    said = llmbatch(*job, "--kd-temperatures=2", "--draws=4", status=2).stderr
    assert "--mass is 1.0 and was 0.5" in said
    assert "--draws is 4 and was 3" in said
    assert "--kd-temperatures is [2.0] and was [2.0, 0.7]" in said


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--mass=0", "above 0"),
        ("--mass=99", "up to 1"),
        ("--mass=0.9 --logprobs=all", "--logprobs K"),
        ("--draws=1025", "0 to 1024"),
        ("--kd-temperatures=0", "from 0.01"),
        ("--kd-temperatures=2,2", "different"),
        ("--kd-temperatures=1;2", "commas"),
        ("--kd-temperatures=nan", "numbers"),
        ("--kd-temperatures=" + ",".join(map(str, range(1, 18))), "up to 16"),
    ],
)
def test_a_wrong_value_is_refused(options, said):
    assert said in llmbatch("--model=m", *options.split(), "in.jsonl", status=2).stderr
