"""Penalties, biases, min_tokens, the thinking budget, and settings from generation_config.json.

tests/reference/test_steered_draws.py compares the draws with Transformers.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import eviction, steering
from support.checkpoints import write_checkpoint
from support.harness import (
    PROGRAM,
    assert_same_rows,
    command,
    llmbatch,
    part_paths,
    read_rejects,
    read_rows,
    run,
    tool,
    write_jsonl,
)
from support.model_folders import edit_json
from support.small_jobs import only_error
from support.steering import answer, favouring, ids, marks, with_prompts
from support.variants import EOS, make_config


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "llama3")


def job(model, records, *options, program=PROGRAM, status=0):
    shutil.rmtree("out", ignore_errors=True)
    common = ["--model", model, "--device=cpu", "--threads=1", "--store=float32", "--max-tokens=30"]
    words = [*common, "-o", "out", *options, write_jsonl("in.jsonl", records)]
    return run(command(*words, program=program), status=status).stderr


def generate(*arguments, **keywords):
    job(*arguments, **keywords)
    llmbatch("verify", "--max-reject-fraction=1", "out")
    return read_rows("out")


def job_id():
    return json.loads(Path("out/manifest.json").read_text())["job_id"]


@pytest.mark.parametrize("shards", [1, 2])
def test_greedy_tokens_follow_the_penalties_and_the_stored_values_do_not(model, shards):
    options = ["--logprobs=all", f"--tp={shards}", f"--workers-per-device={shards}"]
    rows = generate(model, with_prompts(steering.GREEDY), "--temperature=0", *options)
    for row, settings in zip(rows, steering.GREEDY, strict=True):
        steering.assert_greedy_follows(row, settings)
        assert row.json["extra"] == {}
    assert [len(answer(row)) for row in rows[-2:]] == [10, 2]
    assert [row.json["finish"] for row in rows[-2:]] == ["stop", "stop"]
    scored = generate(model, [{"input_ids": row.tokens.tolist()} for row in rows], *options)
    for row, again in zip(rows, scored, strict=True):
        for name in ("logprob", "logprobs", "entropy"):
            expected = again.targets[name][row.prompt_length - 1 :]
            np.testing.assert_allclose(row.targets[name], expected, atol=1e-4)


def test_steering_changes_no_bit_of_what_is_stored_for_a_prefix(model):
    prompt = with_prompts([{}])[0]
    records = [prompt | own | {"min_tokens": 1} for own in steering.MIXED + steering.GREEDY]
    stored = ["--draws=8", "--kd-temperatures=2", "--max-tokens=1", steering.MIXED_MARKS]
    plain = generate(model, [prompt] * len(records), *stored)
    for row, other in zip(generate(model, records, *stored), plain, strict=True):
        for name in row.targets.keys() - {"logprob"}:
            np.testing.assert_array_equal(row.targets[name], other.targets[name], name)


def test_options_steer_as_a_records_own_settings_do_and_name_the_job(model):
    settings = {
        "presence_penalty": 0.5,
        "frequency_penalty": 0.25,
        "repetition_penalty": 1.5,
        "min_tokens": 20,
        "thinking_token_budget": 4,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    body = {"prompt": "a(", "logit_bias": {str(EOS): 9}}
    own = generate(model, [{"body": body | settings}], marks("(", ")"))
    assert_same_rows(generate(model, [{"body": body}], marks("(", ")"), *flags), own)
    for flag in flags:
        others = [word for word in flags if word != flag]
        words = ["--model", model, "-o", "out", "--store=float32", "--max-tokens=30", "in.jsonl"]
        said = llmbatch(*words, marks("(", ")"), *others, status=2).stderr
        assert f"{flag.partition('=')[0]} is off and was" in only_error(said)


def test_batching_eviction_and_resuming_change_no_bit(model):
    records = [a | b for a, b in zip(eviction.records(150), steering.MIXED, strict=True)]
    options = [*eviction.OPTIONS, steering.MIXED_MARKS, "--logprobs=4", "--part-rows=2"]
    roomy = generate(model, records, *options)
    assert sum(row.json.get("forced_tokens", 0) for row in roomy) > 20
    part_paths("out")[1].unlink()
    words = ["--model", model, "--device=cpu", "--store=float32", "--max-tokens=30", *options]
    llmbatch(*words, "--max-num-seqs=1", "-o", "out", "in.jsonl")
    assert_same_rows(read_rows("out"), roomy)
    options += [f"--kv-cache-memory-bytes={eviction.cache_bytes(make_config('llama3'), 4)}"]
    for way in (["--swap-space=0", "--refill"], ["--swap-space=0.01"]):
        said = job(model, records, *options, *way, program=tool("restless"))
        assert eviction.evictions(said).count > 6
        assert_same_rows(read_rows("out"), roomy)


@pytest.mark.parametrize(("opening", "closing"), [("(", ")"), ("((", ")()"), ("|", "|")])
def test_a_budget_closes_each_think_block(model, opening, closing):
    budgets = [0, 1, 2, 5, -1]
    own = {"logit_bias": favouring(opening + closing, 6), "n": 4}
    records = with_prompts([own | {"thinking_token_budget": budget} for budget in budgets])
    if opening != closing:
        records += [record | {"prompt_token_ids": ids(f"a{opening}bc")} for record in records]
    rows = generate(model, records, marks(opening, closing), "--ignore-eos", "--max-tokens=60")
    forced = np.zeros(len(records), int)
    for row in rows:
        budget = records[row.record]["thinking_token_budget"]
        limit = budget if budget >= 0 else np.inf
        forced[row.record] += steering.assert_budget_kept(row, ids(opening), ids(closing), limit)
    assert all(forced[:3] > 0) and forced[4] == 0


@pytest.fixture
def thinker():
    """Its ids 259 and 260 are <think> and </think>, as special tokens."""
    folder = write_checkpoint("thinker", "llama3")
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    tags = [added[0] | {"id": 259 + i, "content": t} for i, t in enumerate(["<think>", "</think>"])]
    edit_json(folder / "tokenizer.json", added_tokens=added + tags)
    return folder


def test_a_models_own_marks_are_found_and_a_longer_closing_is_forced(thinker):
    records = [{"prompt": "a<think>", "logit_bias": {"260": bias}} for bias in (-100, 100)]
    options = ["--thinking-token-budget=3", "--ignore-eos", "--max-tokens=9"]
    spent, closed = generate(thinker, records, *options)
    assert steering.assert_budget_kept(spent, [259], [260], 3) == 1
    assert "forced_tokens" not in closed.json
    config = '--reasoning-config={"reasoning_end_str": "So.</think>"}'
    spent, closed = generate(thinker, records, *options, config)
    assert steering.assert_budget_kept(spent, [259], [260], 3, [*ids("So."), 260]) == 4
    assert "So.</think>" in spent.json["raw_text"] and "forced_tokens" not in closed.json


def test_an_answer_that_is_all_forced_is_a_reject_and_no_fault_of_the_model(thinker):
    records = [{"prompt": "a<think>", "stop": "</think>"}] * 70 + [{"prompt": "a"}]
    assert len(generate(thinker, records, "--thinking-token-budget=0", status=3)) == 1
    assert "thinking budget forced" in read_rejects("out")[0]["reason"]


def test_a_records_stop_tokens_replace_the_options_but_not_the_models(model):
    first, second = ids("ab")
    order = {"logit_bias": {str(first): 100, str(second): 70, str(EOS): 40}}
    records = [order, order | {"stop_token_ids": [second]}, order | {"stop_token_ids": []}]
    records = with_prompts([own | {"repetition_penalty": 100} for own in records])
    rows = generate(model, records, "--temperature=0", f"--stop-token-ids={first}")
    assert [answer(row) for row in rows] == [[first], [first, second], [first, second, EOS]]
    assert [row.json["text"] for row in rows] == ["", "a", "ab"]


def test_a_stop_string_counts_only_after_min_tokens(model):
    own = {"logit_bias": favouring("a", 100), "stop": "aa"}
    rows = generate(model, with_prompts([own | {"min_tokens": count} for count in (0, 1, 2, 5)]))
    assert [(len(answer(row)), row.json["text"]) for row in rows] == [
        (2, ""),
        (2, ""),
        (3, "a"),
        (6, "aaaa"),
    ]


def test_bans_may_leave_fewer_tokens_than_top_k(model):
    own = {"stop_token_ids": [*range(3, 259)], "min_tokens": 30, "top_k": 50, "top_p": 0.999}
    (row,) = generate(model, with_prompts([own | {"temperature": 50}]))
    assert set(answer(row)) == {0, 1, 259, 260}


def test_bad_settings_name_their_cause(model):
    causes = [
        ({"presence_penalty": 2.5}, "from -2 to 2"),
        ({"frequency_penalty": "1"}, "from -2 to 2"),
        ({"repetition_penalty": 0}, "1 is off"),
        ({"min_tokens": 31}, "above the 30 of max_tokens"),
        ({"thinking_token_budget": 5}, "--reasoning-config"),
        ({"stop_token_ids": [261]}, "stop_token_ids[0] is 261"),
        ({"stop_token_ids": [5] * 1025}, "the limit is 1024"),
        ({"logit_bias": {"261": 1}}, "from 0 to 260"),
        ({"logit_bias": {"the": 1}}, '"the"'),
        ({"logit_bias": {"5": "high"}}, "high"),
        ({"logit_bias": [5]}, "an object"),
    ]
    padded = {"logit_bias": {"5": None, "6": 1e9}, "min_tokens": None, "stop_token_ids": None}
    (row,) = generate(model, with_prompts([own for own, _ in causes] + [padded]), status=3)
    assert answer(row) == [6] * 30
    for (_, cause), reject in zip(causes, read_rejects("out"), strict=True):
        assert cause in reject["reason"]
    for option, cause in [
        ("--min-tokens=31", "above --max-tokens"),
        ("--thinking-token-budget=5", "--reasoning-config names"),
        ('--reasoning-config={"reasoning_end_str": "]"}', "needs both"),
        ('--reasoning-config={"start": "["}', "it takes reasoning_start_str"),
        (marks("(" * 17, ")"), "17 tokens"),
        ("--generation-config=auto", "generation_config.json"),
    ]:
        assert cause in only_error(job(model, [{"prompt": "a"}], option, status=2))


def test_generation_config_fills_in_what_is_not_given():
    model = write_checkpoint("model", "llama3")
    advice = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1}
    edit_json(model / "generation_config.json", **advice, min_p=None, max_new_tokens=7)
    records = with_prompts([{}, {"top_k": 2}])
    rows = generate(model, records, "--generation-config=auto", "--temperature=1")
    taken = job_id()
    spelled = ["--top-k=20", "--top-p=0.95", "--repetition-penalty=1.1"]
    assert_same_rows(generate(model, records, *spelled), rows)
    assert job_id() == taken
    llmbatch(
        "--model", model, "--device=cpu", "--generation-config=auto", "--ignore-eos", "in.jsonl"
    )
    assert [len(answer(row)) for row in read_rows("in.logprobs")] == [7, 7]
    edit_json(model / "generation_config.json", top_p=7)
    said = job(model, records, "--generation-config=auto", status=2)
    assert "generation_config.json: top_p must be" in only_error(said)
