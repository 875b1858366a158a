"""Where rows end, what becomes of rows that the model fails on, and what the job reports."""

import json
import os
import pty
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from support.checkpoints import random_tokens, write_checkpoint
from support.exports import export
from support.harness import (
    TEACHER,
    llmbatch,
    part_paths,
    read_rejects,
    read_rows,
    run,
    started,
    write_jsonl,
)
from support.model_folders import edit_json, write_base_like_model
from support.small_jobs import gpus, on_mock_gpus, only_error

STORY = {"messages": [{"role": "user", "content": "Tell me a story."}]}


def generate(records, *arguments, model=TEACHER, **options):
    write_jsonl("in.jsonl", records)
    shutil.rmtree("in.logprobs", ignore_errors=True)
    job = ["--model", model, "--device=cpu", "--temperature=0", "in.jsonl", *arguments]
    return llmbatch(*job, **options).stderr, read_rows("in.logprobs")


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    folder = tmp_path_factory.mktemp("story")
    rows = write_jsonl(folder / "in.jsonl", [STORY])
    llmbatch("--model", TEACHER, "--device=cpu", "--temperature=0", rows, "-o", folder / "out")
    return read_rows(folder / "out")[0]


def answer(row):
    return row.tokens[row.prompt_length :].tolist()


def test_the_end_token_is_a_target_but_not_text(story):
    assert story.json["finish"] == "stop"
    assert answer(story).index(2) == len(answer(story)) - 1 > 12
    assert story.targets["position"].tolist() == list(range(story.prompt_length, len(story.tokens)))
    assert "<|im_end|>" not in story.json["text"]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_end_token_of_either_file_stops_a_row(story, file):
    token = answer(story)[6]
    path = Path(shutil.copytree(TEACHER, "model")) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": [1, token]}))
    _, [row] = generate([STORY], model="model")
    assert answer(row) == answer(story)[: answer(story).index(token) + 1]


@pytest.mark.parametrize(
    ("file", "token"),
    [
        ("tokenizer_config.json", "<|im_end|>"),
        ("special_tokens_map.json", {"content": "<|im_end|>"}),
    ],
)
def test_the_tokenizers_own_end_token_stops_a_row(story, file, token):
    model = write_base_like_model("model")
    edit_json(model / "tokenizer_config.json", eos_token="<|endoftext|>")
    longer = ["--max-tokens", len(answer(story)) + 3]
    assert generate([STORY], *longer, model=model)[1][0].json["finish"] == "length"
    edit_json(model / file, eos_token=token)
    _, [row] = generate([STORY], *longer, model=model)
    assert (answer(row), row.json) == (answer(story), story.json | {"file": "in.jsonl"})
    assert generate([STORY], *longer, "--ignore-eos", model=model)[1][0].json["finish"] == "length"


def test_a_prefilled_turn_goes_on_and_is_exported_whole(story):
    text = story.json["text"]
    begun = text[: text.index(" ", 5)]
    prefill = {"role": "assistant", "content": begun}
    _, [row] = generate([{"messages": [*STORY["messages"], prefill | {"prefix": True}]}])
    assert row.tokens.tolist() == story.tokens.tolist()
    assert (row.json["messages"][-1], begun + row.json["text"]) == (prefill, text)
    assert row.json["chat_template_kwargs"] == {"continue_final_message": True}
    export("chat", "in.logprobs")
    whole = [*STORY["messages"], {"role": "assistant", "content": text}]
    assert json.loads(Path("exported/train-000000.jsonl").read_text()) == {"messages": whole}


def test_stop_strings_have_limits(story):
    word = story.json["text"].split()[3]
    most = [f"{number:1024}" for number in range(255)] + [word]
    records = [STORY | {"stop": stop} for stop in (most, [*most, "."], "x" * 1025)]
    _, [row] = generate(records, status=3)
    assert row.json["text"] == story.json["text"].partition(word)[0]
    causes = ["257 stop strings, and the limit is 256", "1025 bytes, and the limit is 1024"]
    options = [[f"--stop={number}" for number in range(257)], ["--stop", "x" * 1025]]
    for cause, reject, stops in zip(causes, read_rejects("in.logprobs"), options, strict=True):
        assert cause in reject["reason"]
        refusal = llmbatch("--model", TEACHER, "in.jsonl", "-o", "new", *stops, status=2)
        assert "--stop: " in refusal.stderr and cause in refusal.stderr


def test_ignore_eos_leaves_the_users_own_stop_tokens(story):
    longer = len(answer(story)) + 3
    _, [row] = generate([STORY], "--ignore-eos", "--max-tokens", longer)
    assert (len(answer(row)), row.json["finish"]) == (longer, "length")
    _, [row] = generate([STORY], "--ignore-eos", "--stop-token-ids", f"0,{answer(story)[0]}")
    assert (answer(row), row.json["finish"]) == (answer(story)[:1], "stop")


def test_stop_strings_cross_token_edges(story):
    text = story.json["text"]
    stops = [text[start : start + length] for start in range(0, 30, 3) for length in (1, 9)]
    _, rows = generate([STORY | {"stop": ["never said", stop]} for stop in stops])
    tokenizer = json.loads((TEACHER / "tokenizer.json").read_text())
    lengths = {id: len(token) for token, id in tokenizer["model"]["vocab"].items()}
    for stop, row in zip(stops, rows, strict=True):
        assert (row.json["text"], row.json["finish"]) == (text[: text.index(stop)], "stop")
        ends = np.cumsum([lengths[token] for token in answer(story)[:-1]])
        assert len(answer(row)) == np.searchsorted(ends, text.index(stop) + len(stop)) + 1


def test_generation_stops_at_the_models_length(story):
    stderr, [row] = generate([STORY], "--max-model-len", story.prompt_length + 4)
    assert (answer(row), row.json["finish"]) == (answer(story)[:4], "length")
    assert "1 of 1 (100.0%) were cut" in stderr


@pytest.fixture
def poisoned():
    """A model in which token 9, and only that, makes every later logit NaN."""

    def poison(tensors):
        tensors["model.embed_tokens.weight"][9, 0] = np.nan

    return write_checkpoint("poisoned", "llama2", edit=poison)


def test_a_row_with_nan_logits_is_a_reject_and_spoils_no_other(poisoned):
    good = [{"input_ids": random_tokens(70, n, limit=9)} for n in range(4)]
    bad = [{"input_ids": [5, 9] * 60}, {"prompt_token_ids": [9] * 90, "n": 2}]
    _, alone = generate(good, model=poisoned)
    # One slot, so that the later rows get the blocks that the bad ones filled.
    _, rows = generate([*bad, *good, *bad], "--max-num-seqs", 1, model=poisoned, status=3)
    rejects = read_rejects("in.logprobs")
    assert [reject["line"] for reject in rejects] == [1, 2, 7, 8]
    assert all("NaN" in reject["reason"] for reject in rejects)
    for row, expected in zip(rows, alone, strict=True):
        np.testing.assert_array_equal(row.targets["logprob"], expected.targets["logprob"])


@pytest.mark.parametrize("count", [3, 200])
def test_a_whole_batch_of_nan_rows_fails_the_job_and_publishes_nothing(poisoned, count):
    stderr, _ = generate(
        [{"input_ids": [9, 5]}] * count, "--part-rows", 1, model=poisoned, status=1
    )
    assert "NaN or infinite logits" in only_error(stderr)
    assert not part_paths("in.logprobs")


def test_a_row_that_cannot_fit_alone_names_the_option():
    model = write_checkpoint("model", "llama2", max_position_embeddings=1 << 24)
    write_jsonl("in.jsonl", [{"prompt_token_ids": [5], "max_tokens": 1 << 23}])
    stderr = run(on_mock_gpus("--model", model, "in.jsonl"), env=gpus(1), status=1).stderr
    assert re.search(r"in.jsonl, line 1: .*cache", stderr)
    assert "--tensor-parallel-size" in only_error(stderr)


def test_an_input_without_a_usable_record_fails_at_once():
    stderr, _ = generate([{"question": "?", "answer": "!"}] * 2000, status=2)
    assert all(
        word in only_error(stderr) for word in ("first 1,000", "question", "answer", "--field")
    )
    assert "no record" in generate([], status=2)[0]
    assert not Path("in.logprobs").exists()


def test_allowed_rejects_may_all_stand_at_the_start():
    records = [{"input_ids": [5] * 9}] * 1200 + [{"input_ids": [5, 6]}] * 1300
    _, rows = generate(records, "--max-model-len=8", "--max-reject-fraction=0.5", "--logprobs=1")
    assert len(rows) == 1300


def test_the_summary_agrees_with_the_files():
    model = Path(shutil.copytree(TEACHER, "model"))
    (model / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 1}')
    records = [{"prompt": "Once upon a time", "max_tokens": n} for n in (2, 2, 2, 11)]
    stderr, rows = generate(records, "--logprobs", 1, "--ignore-eos", model=model)
    tails = np.concatenate([row.targets["tail_logprob"] for row in rows]).astype(np.float64)
    size = part_paths("in.logprobs")[0].stat().st_size
    assert f"{100 * (1 - np.exp(tails).mean()):.2f}% of the probability mass" in stderr
    assert f"{size / 17:.1f} bytes a target" in stderr
    # Ten decode steps of a batch of four: one full, and nine with one row.
    assert re.search("batch occupancy: 3[23]% .*--refill", stderr)
    assert re.search("temperature 0, .*generation_config.json: temperature 0.6\n", stderr)
    assert "--chat" in stderr
    assert "\r" not in stderr


def test_a_terminal_gets_a_bar(small_job):
    screen, terminal = pty.openpty()
    words = on_mock_gpus(*small_job.arguments, "-o", "out")
    with started(words, env=gpus(1, "slow"), stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while not re.search(rb"\r\x1b\[K\[#+\.+\] \d+%, [\d,]+ tokens/s, [^,]+ left", shown):
            shown += os.read(screen, 4096)
        assert process.wait(60) == 0
    os.close(screen)
