"""Datasets as people have them, through `llmbatch tokenize` and through whole jobs."""

import gzip
import json
import os
from pathlib import Path

import pytest

from support.harness import TEACHER, llmbatch, part_paths, read_rejects, read_rows, write_jsonl
from support.row_shapes import (
    EXAMPLES,
    TRIALS,
    example_records,
    model_for,
    tokenize,
    write_rich_model,
)
from support.row_spellings import record_pairs

EXPECTED_PATH = Path(__file__).parent / "expected/rows.json.gz"
GOOD = '{"text": "One, two."}\n'


def expected(trial):
    return json.loads(gzip.decompress(EXPECTED_PATH.read_bytes()))[trial]


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def job(*arguments, **options):
    return llmbatch("--model", TEACHER, "--device", "cpu", "-o", "out", *arguments, **options)


@pytest.mark.parametrize("name", TRIALS)
def test_every_shape_has_the_tokens_of_transformers(name, tmp_path):
    model = model_for(TRIALS[name], TEACHER, tmp_path)
    assert tokenize(model, *TRIALS[name].flags(), *EXAMPLES) == expected(name)


def test_every_spelling_in_every_shape_gives_the_chat_that_is_meant(tmp_path):
    pairs = record_pairs()
    path = write_jsonl("rows.jsonl", [saved for saved, _ in pairs.values()])
    rows = tokenize(write_rich_model(TEACHER, tmp_path / "rich"), path)
    for name, row, wanted in zip(pairs, rows, expected("spellings"), strict=True):
        assert row == wanted, name


def as_lines(records, separator="\n", **dump):
    return separator.join(json.dumps(record, **dump) for record in records)


def with_nulls(records):
    """As `datasets` exports them: every row and every message has every column."""
    columns = dict.fromkeys(key for record in records for key in record)
    for record in records:
        row = columns | record
        if row["messages"]:
            absent = {"tool_calls": None, "reasoning_content": None, "name": None}
            row["messages"] = [absent | turn for turn in row["messages"]]
        yield row


SAVED_AS = {
    "windows": lambda rows: "\ufeff" + as_lines(rows, "\r\n\r\n", ensure_ascii=False),
    "array": lambda rows: json.dumps(rows),
    "pretty-array-gzip": lambda rows: gzip.compress(json.dumps(rows, indent=2).encode()),
    "gzip-members": lambda rows: b"".join(
        gzip.compress(f"{json.dumps(r)}\n".encode()) for r in rows
    ),
    "nulls": lambda rows: as_lines(with_nulls(rows)),
    "nan": lambda rows: as_lines({"input": float("nan"), "id": 2**64} | row for row in rows),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_way_a_file_was_saved_changes_no_token(form, tmp_path):
    model = write_rich_model(TEACHER, tmp_path / "rich")
    assert tokenize(model, write("rows", SAVED_AS[form](example_records()))) == expected("rich")


def test_messages_and_their_rendered_text_have_one_bos(tmp_path):
    rendered = "<|endoftext|><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    records = [{"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": rendered}]
    model = write_rich_model(TEACHER, tmp_path / "rich")
    chat, text = tokenize(model, write_jsonl("rows.jsonl", records))
    assert chat["input_ids"] == text["input_ids"]
    assert chat["input_ids"].count(chat["input_ids"][0]) == 1


def test_text_marks_targets_and_is_safe_for_a_terminal():
    records = [
        {"prompt": "語\\n⟦\n", "completion": "\x1b[2J\u202e語"},
        {"messages": [{"role": "user", "content": "Hi"}]},
    ]
    shown = llmbatch("tokenize", "--text", "--model", TEACHER, write_jsonl("rows.jsonl", records))
    assert shown.stdout.splitlines() == [
        "0\t" + r"語\\n\u27e6\n⟦\x1b[2J\u202e語⟧",
        "1\t" + r"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n⟦…⟧",
    ]


def test_tokenize_lists_rejects_and_goes_on():
    inputs = write("a.jsonl", "oops\x1b\n" + GOOD), write("b.jsonl", f'\n{{"q": "Why?"}}\n{GOOD}')
    result = llmbatch("tokenize", "--model", TEACHER, *inputs, status=3)
    assert [json.loads(line)["record"] for line in result.stdout.splitlines()] == [1, 3]
    first, second, _ = result.stderr.splitlines()
    assert "a.jsonl, line 1: record 0" in first and "not valid JSON" in first
    assert "b.jsonl, line 2: record 2" in second and '"q"' in second and "--field" in second
    assert len(tokenize(TEACHER, *inputs, "--max-reject-fraction", 0.5)) == 2
    assert len(tokenize(TEACHER, *inputs, "--field", "prompt=q", "--limit", 3, status=3)) == 2


def test_tokenize_fails_when_its_output_is_lost():
    with Path("/dev/full").open("w") as full:
        result = llmbatch("tokenize", "--model", TEACHER, *EXAMPLES, stdout=full, status=1)
    assert "cannot write" in result.stderr


REFUSED = {
    "Parquet": lambda: write("rows.parquet", b"PAR1\x15\x04"),
    "CSV": lambda: write("rows.csv", "id,prompt\n1,Why?\n"),
    "UTF-16": lambda: write("rows.jsonl", GOOD.encode("utf-16")),
    "cut short": lambda: write("rows.jsonl.gz", gzip.compress(GOOD.encode() * 20000)[:-4]),
    "array is cut": lambda: write("rows.json", f"[{GOOD},{GOOD}"),
    "pipe": lambda: os.mkfifo("rows.jsonl") or "rows.jsonl",
    "json.dumps": lambda: write("rows.jsonl", str({"prompt": "Why?"})),
    "--field": lambda: write("rows.jsonl", '{"question": "Why?"}\n'),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_unusable_input_is_refused_before_any_work(cause):
    path = REFUSED[cause]()
    assert cause in llmbatch("tokenize", "--model", TEACHER, path, status=2).stderr
    assert cause in job(path, status=2).stderr
    assert not part_paths("out")


def test_a_job_stores_the_rows_that_tokenize_shows():
    records = example_records()
    packed = write("rows.json.gz", gzip.compress(json.dumps(records, indent=1).encode()))
    job(packed, "--max-tokens", 2, "--ignore-eos", "--logprobs", 1, "--part-rows", 5, ranks=2)
    rows = read_rows("out")
    assert len(rows) == sum(record.get("n", 1) for record in records)
    wanted = expected("plain")
    for row in rows:
        record, ids = records[row.record], wanted[row.record]["input_ids"]
        generated = range(len(ids), len(row.tokens))
        assert row.tokens[: len(ids)].tolist() == ids
        assert row.targets["position"].tolist() == (wanted[row.record]["targets"] or [*generated])
        assert row.json["id"] == record.get("id", record.get("custom_id"))
        if not wanted[row.record]["targets"]:
            settings = record.get("body", record)
            limit = settings.get("max_completion_tokens", settings.get("max_tokens", 2))
            assert row.prompt_length == len(ids)
            assert len(generated) == limit or "stop" in settings


def test_a_job_keeps_what_it_does_not_use_and_lists_what_it_cannot():
    question, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}
    meta = {"tags": ["é\0", None, 0.1], "count": 2**63 - 1}
    lines = [
        json.dumps({"id": 7, "messages": [question, answer], "meta": meta}),
        "",
        '{"text": "cut',
        json.dumps({"id": 2**64, "text": "One, two. " * 20, "score": float("nan")}),
    ]
    path = write("rows.jsonl", "\n".join(lines))
    job(path, "--regenerate", "--truncate", "--max-model-len", 32, "--max-tokens", 1, status=3)
    chat, text = (row.json for row in read_rows("out"))
    assert (chat["id"], chat["line"], chat["messages"]) == (7, 1, [question])
    assert chat["extra"] == {"messages": [answer], "meta": meta}
    assert (text["id"], text["line"], text["finish"]) == (str(2**64), 4, "truncated")
    as_written = {"id": str(2**64), "score": "NaN"}
    assert text["extra"] == {"score": None, "llmbatch_as_written": as_written}
    [reject] = read_rejects("out")
    assert (reject["record"], reject["line"], Path(reject["file"]).name) == (1, 3, path)
    assert "cut short" in reject["reason"]
