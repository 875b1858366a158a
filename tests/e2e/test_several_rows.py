"""Records that make several different rows: windows, packed sequences and preference pairs."""

import json
import re

import numpy as np
import pytest

from support.chats import assistant, user
from support.checkpoints import random_tokens
from support.harness import TEACHER, llmbatch, read_rejects, read_rows, write_jsonl
from support.small_jobs import only_error


def tokenize(records, *flags, status=0):
    path = write_jsonl("tokenize.jsonl", records)
    done = llmbatch("tokenize", "--model", TEACHER, path, *flags, status=status)
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


def job(name, records, *flags):
    path = write_jsonl(f"{name}.jsonl", records)
    log = llmbatch("--model", TEACHER, "--device", "cpu", "--logprobs", 4, path, *flags).stderr
    llmbatch("verify", f"{name}.logprobs")
    assert not read_rejects(f"{name}.logprobs")
    return read_rows(f"{name}.logprobs"), log


def assert_scored_as_if_alone(rows):
    """Each row must have the bits of a record of just its tokens and targets."""
    records = []
    for row in rows:
        labels = np.full(len(row.tokens), -100)
        labels[row.targets["position"]] = row.tokens[row.targets["position"]]
        records.append({"input_ids": row.tokens.tolist(), "labels": labels.tolist()})
    alone, _ = job("alone", records)
    for row, other in zip(rows, alone, strict=True):
        for name, values in row.targets.items():
            np.testing.assert_array_equal(values, other.targets[name], name)


@pytest.mark.parametrize("overlap", [0, 1, 5, 15])
def test_windows_have_each_target_once(overlap):
    documents = [random_tokens(length, length) for length in (15, 16, 17, 31, 32, 100)]
    flags = ["--split-long", "--split-overlap", overlap, "--max-model-len", 16]
    lines, _ = tokenize([{"input_ids": ids} for ids in documents], *flags)
    for record, ids in enumerate(documents):
        own = [line for line in lines if line["record"] == record]
        assert [line.get("sample", 0) for line in own] == list(range(len(own)))
        scored = []
        for sample, line in enumerate(own):
            start = sample * (16 - max(overlap, 1))
            assert line["input_ids"] == ids[start : start + 16]
            scored += [start + position for position in line["targets"]]
        assert scored == list(range(1, len(ids)))


def test_a_job_scores_windows_as_rows_of_their_own():
    long_prompt = {"prompt": "One, two. " * 20, "completion": "Three, four. " * 12, "id": "a"}
    records = [{"input_ids": random_tokens(90, 1)}, long_prompt, {"prompt_token_ids": [5] * 50}]
    flags = ["--split-long", "--split-overlap", 8, "--max-model-len", 32, "--truncate"]
    rows, _ = job("long", records, *flags)
    assert [row.json["finish"] for row in rows if row.record == 2] == ["truncated"]
    windows = [row for row in rows if row.record < 2]
    assert {row.json["finish"] for row in windows} == {"scored"}
    assert_scored_as_if_alone(windows)

    (whole,), _ = tokenize([long_prompt])
    own = [row for row in rows if row.record == 1]
    offsets = [row.json["token_offset"] for row in own]
    assert offsets[0] > 0  # windows that lie within the prompt are left out
    assert [row.sample for row in own] == list(range(len(own)))
    assert {row.json["id"] for row in own} == {"a"}
    positions = [row.targets["position"] + at for row, at in zip(own, offsets, strict=True)]
    assert np.concatenate(positions).tolist() == whole["targets"]
    assert own[0].prompt_length + offsets[0] == whole["targets"][0]

    plan = json.loads(llmbatch("plan", "--json", "--model", TEACHER, "long.jsonl", *flags).stdout)
    assert (plan["rows"], plan["longest_row"]) == (len(rows), 32)
    assert plan["max_targets"] == sum(len(row.targets["position"]) for row in rows)

    refused = llmbatch("--model", TEACHER, "--logprobs", 4, "long.jsonl", *flags[3:], status=2)
    assert "--split-long is off and was on" in only_error(refused.stderr)


def test_a_packed_row_is_scored_as_its_sequences():
    ids = random_tokens(20, 3)
    positions = [*range(7), 0, *range(4), *range(30, 38)]
    padded = {"input_ids": [0, 0, *ids], "attention_mask": [0, 0] + [1] * 20}
    masked = {"input_ids": ids, "seq_lengths": [7, 1, 4, 8], "completion_mask": [0] * 9 + [1] * 11}
    records = [padded | {"position_ids": [0, 0, *positions]}, masked, {"input_ids": ids}]
    rows, log = job("packed", records, "--split-packed")
    assert "no effect" not in log
    assert [(row.record, row.sample, row.json.get("token_offset")) for row in rows] == [
        *[(0, 0, 0), (0, 1, 8), (0, 2, 12)],
        *[(1, 0, 8), (1, 1, 12)],
        (2, 0, None),
    ]
    pieces = [ids[:7], ids[8:12], ids[12:], ids[8:12], ids[12:], ids]
    assert [row.tokens.tolist() for row in rows] == pieces
    assert all(row.targets["position"].tolist() == list(range(1, len(row.tokens))) for row in rows)
    assert_scored_as_if_alone(rows)


def test_the_length_is_that_of_a_packed_sequence():
    record = {"input_ids": list(range(5, 25)), "seq_lengths": [8, 12]}
    flags = ["--split-packed", "--max-model-len", 8]
    for more, lengths in [("--truncate", [8, 8]), ("--split-long", [8, 8, 5])]:
        assert [len(row["input_ids"]) for row in tokenize([record], *flags, more)[0]] == lengths
    assert "a packed sequence has 12 tokens" in tokenize([record], *flags, status=2)[1]


ASKED = [user("Name a colour."), assistant("Red."), user("Another?")]
GOOD, BAD = assistant("Green."), assistant("No.")
AS_CHATS = [{"prompt": ASKED, "completion": [answer]} for answer in (GOOD, BAD)]
AS_TURNS = [{"prompt": ASKED[:1], "completion": [answer]} for answer in (GOOD, BAD)]
AS_TEXTS = [{"prompt": "The sky is", "completion": answer} for answer in (" blue.", " red.")]
WHOLE = {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}
STRINGS = {"chosen": "Green.", "rejected": "No."}


def sharegpt(turn):
    return {"from": "human" if turn["role"] == "user" else "gpt", "value": turn["content"]}


@pytest.mark.parametrize(
    ("pair", "flags", "answers"),
    [
        ({"prompt": "The sky is", "chosen": " blue.", "rejected": " red."}, [], AS_TEXTS),
        ({"chosen": "The sky is blue.", "rejected": "The sky is red."}, [], AS_TEXTS),
        (
            {"chosen": "Un café", "rejected": "Un cafè"},
            [],
            [{"prompt": "Un caf", "completion": letter} for letter in "éè"],
        ),
        ({"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]}, [], AS_CHATS),
        (WHOLE, [], AS_CHATS),
        (WHOLE | {"chosen": [turn | {"name": None} for turn in WHOLE["chosen"]]}, [], AS_CHATS),
        (WHOLE | {"prompt": ASKED}, [], AS_CHATS),
        (WHOLE | {"prompt": "Name a colour.", "messages": WHOLE["chosen"]}, [], AS_CHATS),
        (STRINGS | {"instruction": "Name a colour."}, [], AS_TURNS),
        (STRINGS | {"question": "Name a colour."}, ["--chat", "--field=prompt=question"], AS_TURNS),
        (
            {"conversations": list(map(sharegpt, ASKED))}
            | {"chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
            [],
            AS_CHATS,
        ),
        (
            {"messages": [ASKED[0], GOOD], "rejected_response": "No."},
            ["--field=rejected=rejected_response"],
            AS_TURNS,
        ),
        (
            {"prompt": ASKED, "a": [GOOD], "b": [BAD]},
            ["--field=chosen=a", "--field=rejected=b"],
            AS_CHATS,
        ),
    ],
)
def test_a_pair_gives_the_rows_of_its_two_answers(pair, flags, answers):
    lines, log = tokenize([pair], "--preference", *flags)
    assert "no effect" not in log
    expected, _ = tokenize(answers)
    assert lines == [line | {"record": 0, "sample": line["record"]} for line in expected]


def test_the_answers_of_a_pair_share_their_prompts_cache():
    asked = [user("Name a colour. " * 40)]
    pair = {"prompt": asked, "chosen": [GOOD], "rejected": [BAD], "id": 7, "margin": 2}
    rows, log = job("pairs", [pair, {"text": "One, two."}], "--preference")
    assert [(row.sample, row.json.get("answer")) for row in rows] == [
        (0, "chosen"),
        (1, "rejected"),
        (0, None),
    ]
    assert all((row.json["id"], row.json["extra"]) == (7, {"margin": 2}) for row in rows[:2])
    whole_blocks = (rows[1].prompt_length - 1) // 64 * 64
    fed = sum(int(row.targets["position"][-1]) for row in rows)
    assert whole_blocks > 0
    assert re.search(r"(\d+)% of the given", log)[1] == f"{100 * whole_blocks / fed:.0f}"
    assert_scored_as_if_alone(rows)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "One,", "chosen": " two"}, "no rejected one"),
        ({"prompt": "One,", "chosen": None, "rejected": " six"}, "no chosen answer"),
        ({"prompt": "One,", "chosen": " two", "rejected": ""}, "the rejected answer: nothing to"),
        ({"chosen": "Yes.", "rejected": "No."}, "the pair has no prompt"),
        ({"input_ids": [5, 6], "position_ids": [0]}, '"position_ids" has 1 entries'),
        ({"input_ids": [5, 6], "position_ids": [0, -1]}, "position_ids[1] is -1"),
        ({"input_ids": [5, 6], "position_ids": [0, 0]}, "nothing to score"),
        ({"input_ids": [5, 6, 7], "seq_lengths": [2, 2]}, "lengths that add up"),
    ],
)
def test_a_faulty_record_is_one_reject(record, cause):
    lines, log = tokenize([{"text": "One."}, record], "--preference", "--split-packed", status=3)
    assert [line["record"] for line in lines] == [0]
    assert cause in log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--split-overlap", 4], "give both"),
        (["--split-long", "--split-overlap", 16, "--max-model-len", 16], "must be below"),
        (["--preference", "--regenerate"], "cannot go with --regenerate"),
    ],
)
def test_options_that_contradict_each_other_are_refused(flags, cause):
    assert cause in only_error(tokenize([{"text": "One."}], *flags, status=2)[1])


def test_without_their_options_the_fields_stay_in_extra():
    extra = {"position_ids": None, "seq_lengths": [1, 2], "chosen": None, "rejected": "No."}
    (row,), _ = job("plain", [{"input_ids": [5, 6, 7]} | extra])
    assert row.json["extra"] == extra
