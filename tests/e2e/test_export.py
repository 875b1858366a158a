"""`python -m llmbatch export`, against the parts as h5py reads them.

tests/reference/test_export_losses.py shows that the trainers' forms are aligned.
"""

import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from llmbatch._export import parquet_files
from made_up_output import EXTRA, job_id_of, write_output
from support.exports import (
    PACKAGE,
    PACKAGE_ENVIRONMENT,
    RECORDS,
    chat,
    export,
    read_export,
    teacher_job,
)
from support.harness import part_paths, read_rows, run, started, write_jsonl
from support.small_jobs import only_error, wait_until

ENTRY_COLUMNS = {
    "distillkit": ("token_ids", "top_values"),
    "nemo-aligner": ("topk_token_ids", "topk_logits"),
    "axolotl": ("target_token_ids", "target_logprobs"),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    options = ["--logprobs", 8, "--mass", 0.99, "--draws", 3, "--kd-temperatures", "0.7,2"]
    return teacher_job(tmp_path_factory.mktemp("export") / "out", *options)


def refusal(form, *arguments, status=2, **options):
    before = sorted(Path().rglob("*"))
    message = only_error(export(form, *arguments, status=status, **options))
    assert sorted(Path().rglob("*")) == before
    return message


def test_parquet_has_every_stored_value(job):
    export("parquet", job)
    rows = read_rows(job)
    assert (rows[0].targets["top_ids"] == -1).any()
    for record, row in zip(read_export(), rows, strict=True):
        assert (record["record"], record["sample"]) == (row.record, row.sample)
        assert record["prompt_length"] == row.prompt_length
        assert record["input_ids"] == row.tokens.tolist()
        targets = row.targets["position"]
        assert record["labels"] == [t if p in targets else -100 for p, t in enumerate(row.tokens)]
        for name, values in row.targets.items():
            assert record[name] == values.tolist(), name
        for name in ("file", "line", "finish", "text"):
            assert record[name] == row.json.get(name)
        assert json.loads(record["messages"] or "null") == row.json.get("messages")
        assert json.loads(record["extra"]) == row.json["extra"]
    assert [record["id"] for record in read_export()[:4]] == ["capital", "capital", None, "7"]
    about = pq.read_schema("exported/train-000000.parquet").metadata[b"llmbatch"]
    assert json.loads(about)["kd_temperatures"] == [0.7, 2]


def test_odd_text_and_numbers_survive():
    write_output("out")
    export("parquet", "out")
    record = read_export()[1]
    assert (record["id"], json.loads(record["extra"])) == ("r1\x1b", EXTRA)


@pytest.mark.parametrize("stored", ["all", 20])
def test_fewer_entries_are_what_a_job_would_have_stored(stored):
    write_output("wide", top=stored, store="float32")
    expected = write_output("narrow", top=3, store="float32")
    export("parquet", "wide", "--logprobs", 3)
    for record, row in zip(read_export(), expected, strict=True):
        assert "logprobs" not in record
        assert record["top_ids"] == row.targets["top_ids"].tolist()
        assert record["top_logprobs"] == row.targets["top_logprobs"].tolist()
        np.testing.assert_allclose(record["tail_logprob"], row.targets["tail_logprob"], atol=1e-5)


def test_whole_distributions_go_to_parquet_but_not_unasked_to_a_trainer():
    rows = write_output("out", top="all")
    assert "--logprobs 64" in refusal("distillkit", "out")
    export("parquet", "out")
    assert [r["logprobs"] for r in read_export()] == [r.targets["logprobs"].tolist() for r in rows]


@pytest.mark.parametrize("form", ENTRY_COLUMNS)
def test_cut_entries_become_distinct_ids_of_little_weight(form, job):
    export(form, job)
    for record, row in zip(read_export(), read_rows(job), strict=True):
        ids, values = (np.array(record[name]) for name in ENTRY_COLUMNS[form])
        assert np.isfinite(values).all()
        assert (np.diff(values) <= 0).all()
        assert ((ids >= 0) & (ids < 958)).all()
        assert (np.diff(np.sort(ids)) > 0).all()
        at, kept = row.targets["position"] - 1, row.targets["top_ids"] >= 0
        np.testing.assert_array_equal(ids[at][kept], row.targets["top_ids"][kept])
        assert (np.exp(values[at][~kept]) < 0.01 / 900).all()


@pytest.mark.parametrize("form", ENTRY_COLUMNS)
def test_ids_that_the_tokenizer_lacks_are_replaced_and_counted(form):
    rows = write_output("out", top=20, tokenizer={"files": "0", "size": 30})
    said = export(form, "out")
    assert f"their ids: {sum((row.targets['top_ids'] >= 30).sum() for row in rows):,}\n" in said
    for record, row in zip(read_export(), rows, strict=True):
        for position, stored in zip(row.targets["position"], row.targets["top_ids"], strict=True):
            ids, real = record[ENTRY_COLUMNS[form][0]][position - 1], stored[stored < 30].tolist()
            assert ids[: len(real)] == real
            assert len(set(ids) & set(range(30))) == 20


def test_distillkit_has_rows_of_one_length_and_room_for_a_tail(job):
    said = export("distillkit", job)
    longest = max(len(row.tokens) for row in read_rows(job))
    assert f"sequence_length: {longest}," in said
    for record, row in zip(read_export(), read_rows(job), strict=True):
        assert {len(column) for column in record.values()} == {longest}
        assert sum(record["attention_mask"]) == len(row.tokens)
        assert (np.exp(np.float32(record["top_values"])).sum(axis=1) < 1).all()


def test_nemo_aligner_is_told_of_a_short_last_chunk(job):
    said = export("nemo-aligner", job, "--file-rows", 3)
    assert "n_chunks=2, n_examples_per_chunk=3" in said
    assert "2 rows of train_2.jsonl" in said
    assert [len(Path(f"exported/train_{n}.jsonl").read_text().split()) for n in range(3)] == [
        3,
        3,
        2,
    ]
    assert [record["index"] for record in read_export()] == list(range(8))


def test_nemo_aligners_chunks_are_small_and_even():
    write_output("out", edges=(0, 212), length=3)
    said = export("nemo-aligner", "out")
    assert "n_chunks=2, n_examples_per_chunk=106" in said
    assert [len(path.read_text().split()) for path in Path("exported").iterdir()] == [106, 106]


def test_much_padding_is_pointed_out(job):
    assert "are padding" not in export("distillkit", job, to="even")
    teacher_job("out", records=[{"input_ids": [40] * length} for length in (5, 5, 10, 80)])
    assert "69% of the tokens are padding" in export("distillkit", "out")


def test_chats_are_the_prompts_with_their_answers_and_the_rest_is_counted(job):
    message = refusal("chat", job)
    assert f"3 rows scored and not generated (the first from {job}.jsonl:2)" in message
    assert "--skip-unfit" in message
    said = export("chat", job, "--skip-unfit")
    assert "left out 3 rows scored and not generated" in said
    assert "left out 1 row with an answer that was cut short" in said
    assert "left out 1 row with a prompt that is not a chat" in said
    assert read_export() == [
        {"messages": [*RECORDS[r.record]["messages"], {"role": "assistant", "content": text}]}
        for r in read_rows(job)
        if r.record in (0, 6) and (text := r.json["text"])
    ]
    assert len(read_export()) == 3


def test_a_prompts_tools_and_template_variables_go_with_it():
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
    asked = chat("What is the capital of France?")
    records = [asked | {"tools": tools, "chat_template_kwargs": {"tone": "dry"}}, asked]
    teacher_job("out", "--stop", " ", "--chat-template-kwargs", '{"mood": "calm"}', records=records)
    expected = [(tools, {"mood": "calm", "tone": "dry"}), (None, {"mood": "calm"})]
    export("chat", "out")
    assert [(line.get("tools"), line["chat_template_kwargs"]) for line in read_export()] == expected
    shutil.rmtree("exported")
    export("parquet", "out")
    assert expected == [
        (json.loads(row["tools"] or "null"), json.loads(row["chat_template_kwargs"]))
        for row in read_export()
    ]


def test_a_chat_stays_on_its_line():
    question = 'What is the capital of France?\u2028\x85\0"é'
    teacher_job("out", "--stop", " ", records=[chat(question)])
    export("chat", "out")
    assert read_export()[0]["messages"][0]["content"] == question


def test_long_rows_are_refused_or_counted(job):
    short = [row.tokens.tolist() for row in read_rows(job) if len(row.tokens) <= 24]
    assert f"{8 - len(short)} rows of more than 24" in refusal("axolotl", job, "--max-length", 24)
    export("axolotl", job, "--max-length", 24, "--skip-unfit")
    assert [record["input_ids"] for record in read_export()] == short
    assert "no row fits" in refusal("axolotl", job, "--max-length", 1, "--skip-unfit", to="none")


def test_kept_rows_of_several_folders():
    write_output("a")
    narrow = write_output("b", top=3, settings={"seed": 1})
    kept = [("b", 1, 1), ("a", 5, None), ("a", 0, 0)]
    write_jsonl("kept", ({"job_id": job_id_of(j), "record": r, "sample": s} for j, r, s in kept))
    export("parquet", "a", "b", "--keep", "kept", "--file-rows", 3)
    assert len(list(Path("exported").iterdir())) == 2
    folders = {job_id_of(name): name for name in "ab"}
    found = [
        (folders[record["job_id"]], record["record"], record["sample"]) for record in read_export()
    ]
    assert found == [("a", 0, 0), ("a", 5, 0), ("a", 5, 1), ("b", 1, 1)]
    assert read_export()[3]["top_ids"][0] == [*narrow[2].targets["top_ids"][0], -1, -1]


def test_kept_rows_from_a_pipe_into_a_linked_folder(job):
    Path("link").symlink_to("exported")
    piped = ["sh", "-c", """echo '{"record": 2}' | "$@" --keep /dev/stdin""", "sh"]
    export("parquet", job, to="link", wrapper=piped)
    assert [record["record"] for record in read_export()] == [2]


def test_rows_cross_groups_and_files_in_order(monkeypatch):
    monkeypatch.setattr(parquet_files, "_GROUP_BYTES", 500)
    monkeypatch.setattr(parquet_files, "_GROUPS_IN_FILE", 3)
    records = [{"n": n, "pairs": np.full((n % 3, 2), n)} for n in range(25)]
    Path("exported").mkdir()
    parquet_files.write_parquet(records, Path("exported"), None)
    assert len(list(Path("exported").iterdir())) == 5
    assert read_export() == [record | {"pairs": record["pairs"].tolist()} for record in records]


@pytest.mark.parametrize(
    ("form", "options", "words"),
    [
        ("parquet", ["--logprobs", 9], "only 8 entries"),
        ("nemo-aligner", ["--logprobs", 1], "its loss is 0 for any student"),
        ("axolotl", ["--logprobs", 1], "its loss is 0 for any student"),
        ("chat", ["--logprobs", 2], "--logprobs has no meaning"),
        ("distillkit", ["--kd-temperature", 2], "--kd-temperature has no meaning"),
        ("parquet", ["--keep", "/dev/null"], "no rows to export"),
        ("parquet", ["--keep", "\x1b[2J\u202e"], "\\x1b[2J\\u202e: No such file"),
    ],
)
def test_refusals(form, options, words, job):
    assert words in refusal(form, job, *options)


def test_a_missing_extra_is_named(job):
    program = "import runpy, sys; sys.modules['pyarrow'] = None; "
    program += "runpy.run_module('llmbatch', run_name='__main__')"
    words = [sys.executable, "-c", program, "export", job, "-o", "exported", "--format"]
    assert "`export` extra" in run([*words, "parquet"], env=PACKAGE_ENVIRONMENT, status=2).stderr
    run([*words, "nemo-aligner"], env=PACKAGE_ENVIRONMENT)


def test_nothing_is_overwritten(job):
    export("parquet", job)
    before = read_export()
    assert "exists already" in refusal("axolotl", job)
    assert "exists already" in refusal("axolotl", job, to="exported/train-000000.parquet")
    assert read_export() == before


def test_an_unfinished_folder_only_if_asked(job):
    shutil.copytree(job, "out")
    part_paths("out")[0].unlink()
    assert "--allow-unfinished" in refusal("parquet", "out")
    said = export("parquet", "out", "--allow-unfinished")
    assert [record["record"] for record in read_export()] == [3, 4, 5, 6]
    assert "wrote 4 rows" in said


@pytest.mark.parametrize("form", ["parquet", "nemo-aligner"])
def test_a_failed_write_leaves_nothing(form, job):
    limited = ["prlimit", "--fsize=2000", "env", "PYTHONDONTWRITEBYTECODE=1"]
    assert "File too large" in refusal(form, job, status=1, wrapper=limited)


def test_a_signal_leaves_nothing():
    write_output("out", edges=(0, 40), length=200, vocab=100, top=100)
    words = [*PACKAGE, "export", "--format", "nemo-aligner", *["out"] * 50, "-o", "new/exported"]
    with started(words, env=PACKAGE_ENVIRONMENT) as process:
        wait_until(lambda: list(Path().glob("new/.*/*/*.jsonl")), "a draft")
        assert not Path("new/exported").exists()
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert not list(Path("new").iterdir())
