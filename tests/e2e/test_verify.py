"""verify names each kind of fault. Part 0 of the folder has the rows (record, sample) (0, 0),
(1, 0), (1, 1) and (3, 0), each with 8 tokens and targets at 2 to 7, and rejects record 2."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from llmbatch import DataError, Dataset
from made_up_output import write_output
from support.harness import TEACHER, h5py, llmbatch, read_rows, write_jsonl
from support.part_editing import edited_part

PART = Path("out/part-000000.h5")


@pytest.fixture(scope="module")
def sound_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify") / "out"
    write_output(folder)
    return folder


@pytest.fixture(autouse=True)
def _own_copy(sound_folder, tmp_path):
    shutil.copytree(sound_folder, tmp_path / "out")


def fault(env=None):
    result = llmbatch("verify", "out", "--max-reject-fraction", 1, status=1, env=env)
    assert result.stdout == ""
    assert all(line.startswith("llmbatch: ") for line in result.stderr.splitlines())
    return result.stderr


def edited(path=PART):
    return edited_part(path)


def recreate(part, name, values=None, **options):
    del part[name]
    options = {"chunks": True, "shuffle": True, "compression": 32015} | options
    return part.create_dataset(name, data=values, **options)


def test_a_sound_folder_passes_up_to_its_share_of_rejects():
    with edited() as part:
        recreate(part, "tokens/id", part["tokens/id"][:], chunks=(5,))
    passed = llmbatch("verify", "out", "--max-reject-fraction", 0.2)
    assert "10 records, 11 rows, 66 targets, 2 rejects" in passed.stdout
    assert passed.stderr == ""
    assert "rejects" in llmbatch("verify", "out", "--max-reject-fraction", 0.19, status=3).stderr
    llmbatch("verify", "out", status=3)


@pytest.mark.parametrize(
    "options",
    [
        ["--mass", 0.999, "--draws", 1024, "--kd-temperatures", "0.01,0.9,100"],
        ["--logprobs", "all", "--draws", 5, "--kd-temperatures", "0.01,3,100"],
        ["--logprobs", 1, "--store", "float32", "--targets", "all"],
    ],
)
def test_what_a_job_writes_passes(options):
    long = "The cat sat on the mat. " * 9
    records = [{"prompt": "Once", "n": 2}, {"prompt": long, "n": 2}, {"text": long}]
    records += [{"prompt": "Once", "completion": " upon a time", "id": [0.1], "note": {"a": None}}]
    write_jsonl("in.jsonl", records)
    job = ["--model", TEACHER, "-o", "job", "--max-model-len", 24, "--truncate", "in.jsonl"]
    llmbatch(*job, *options)
    assert [row.json["finish"] for row in read_rows("job")[2:]] == ["truncated"] * 3 + ["scored"]
    llmbatch("verify", "job", "--threads", 2)


# Target 0's token is its best entry; target 1's is in the tail.
@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("rows/record", 3, 1, "record 1 has sample 0 twice"),
        ("rows/record", 0, 3, "record 0 has neither a row nor a reject"),
        ("rows/record", 3, 2, "record 2 is a reject, and is there again"),
        ("rows/record", 3, 4, "record 4 belongs in another part"),
        ("rows/sample", 2, 2, "record 1 lacks sample 1"),
        ("rows/sample", 0, 1, "its sample is 1"),
        ("rows/prompt_length", 0, 9, "prompt_length is 9"),
        ("rows/prompt_length", 1, 1, "a generated token is not a target"),
        ("rows/token_start", 0, 1, "must start at 0"),
        ("rows/token_start", 1, 33, "rows/token_start gives it 0 to 33 of 32"),
        ("rows/target_start", 2, 5, "rows/target_start gives it 6 to 5"),
        ("rows/target_start", 4, 23, "23 targets in its rows"),
        ("rows/json", 0, ord("x"), "rows/json, line 1: not valid JSON"),
        ("rows/json", -1, ord(" "), "its last line has no end"),
        ("tokens/id", 0, 50, "outside the vocabulary"),
        ("targets/position", 0, 0, "position 0 is not among"),
        ("targets/position", 5, 8, "position 8 is not among"),
        ("targets/position", 1, 2, "must ascend"),
        ("targets/logprob", 0, -1, "but the token's entry is"),
        ("targets/logprob", 1, -0.5, "too high for a token that is not in top_ids"),
        ("targets/logprob", 1, np.nan, "its logprob is nan"),
        ("targets/entropy", 0, 3, "its entropy is 3"),
        ("targets/entropy", 1, np.nan, "its entropy is nan"),
        ("targets/top_ids", 0, [1, 2, 3, 4, 2], "top_ids has 2 twice"),
        ("targets/top_ids", (0, 4), -1, "top_ids has -1, which is outside"),
        ("targets/top_logprobs", (0, 4), -0.01, "not best first"),
        ("targets/top_logprobs", (0, 4), np.nan, "entry 4 has the logprob nan"),
        ("targets/top_logprobs", 0, 0, "add up to 5"),
        ("targets/tail_logprob", 0, -4, "add up to 1.01"),
    ],
)
def test_a_broken_invariant_is_named(name, index, value, message):
    with edited() as part:
        part[name][index] = value
    said = fault()
    assert message in said
    assert PART.name in said


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("targets/draw_ids", (2, 7), 0, "draw_ids has 0 out of order"),
        ("targets/draw_ids", (2, 7), 10**6, "outside the vocabulary"),
        ("targets/draw_logprobs", (2, 0), 0, "which the entries rule out"),
        ("targets/draw_logprobs", (2, 0), np.nan, "has the logprob nan"),
        ("targets/log_normalizer", (2, 0), 0.1, "log_normalizer at 1 is 0.1"),
        ("targets/log_normalizer", (2, 1), 0, "log_normalizer at 2 is 0"),
        ("targets/query_ids", (2, 0), 10**6, "query_ids has 1000000, which is outside"),
        ("targets/query_ids", (2, 1), 5, "the query of 5 has the logprob -inf"),
        ("targets/query_logprobs", (2, 0), 0, "the query of 900 has the logprob 0"),
        ("targets/query_logprobs", (2, 1), -3, "query_ids has -1"),
    ],
)
def test_a_wrong_draw_query_or_normaliser_is_named(name, index, value, message):
    inputs = write_jsonl("in.jsonl", [{"input_ids": [*range(300, 308)], "query_ids": [[900]] * 7}])
    job = ["--model", TEACHER, "--device=cpu", "--overwrite", "-o", "out", inputs]
    llmbatch(*job, "--draws=8", "--query-ids=2", "--kd-temperatures=1,2")
    with edited() as part:
        part[name][index] = value
    assert message in fault()


def test_entries_must_end_where_the_mass_says():
    shutil.rmtree("out")
    write_output("out", mass=0.5)
    assert "which is not what --mass 0.5 gives" in fault()


def test_a_whole_distribution_must_add_up():
    shutil.rmtree("out")
    write_output("out", top="all")
    with edited() as part:
        part["targets/logprobs"][3] -= np.float16(0.01)
    assert "position 5: its probabilities add up to 0.9" in fault()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("rows/json", b'"scored"', b'"scared"', 'no valid "finish"'),
        ("rows/json", b'"scored"', b'"length"', 'finish "length": it has 2 rows'),
        ("rows/json", b"in.jsonl", b"other.jsonl", 'no valid "file"'),
        ("rows/json", b'"extra"', b'"other"', 'no valid "extra"'),
        ("rejects/json", b'"reason"', b'"season"', 'no valid "reason"'),
    ],
)
def test_wrong_json_is_named(name, old, new, message):
    with edited() as part:
        text = part[name][:].tobytes().replace(old, new, 1)
        recreate(part, name, np.frombuffer(text, "u1"))
    assert message in fault()


ENTROPY = "targets/entropy"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: recreate(p, ENTROPY, shape=(24,), dtype="f4"), "chunk 0: never written"),
        (lambda p: recreate(p, ENTROPY, p[ENTROPY][:].astype("f8")), "wrong type"),
        (lambda p: recreate(p, ENTROPY, p[ENTROPY][:].reshape(-1, 1)), "wrong shape"),
        (lambda p: recreate(p, ENTROPY, p[ENTROPY][1:]), "its length is 23, not 24"),
        (lambda p: recreate(p, ENTROPY, p[ENTROPY][:], compression="gzip"), "filters"),
        (lambda p: p.pop(ENTROPY), ENTROPY),
        (lambda p: p.create_group("notes"), "notes does not belong"),
        (lambda p: p.attrs.modify("format_version", 2), "format_version is 2"),
        (lambda p: p.attrs.modify("vocab_size", 51), "vocab_size is 51"),
        (lambda p: p.attrs.modify("reject_count", 0), "1 rejects, but its attributes say 0"),
        (lambda p: p.attrs.pop("kd_temperatures"), "lacks the attribute kd_temperatures"),
    ],
)
def test_a_wrong_layout_is_named(change, message):
    with edited() as part:
        change(part)
    assert message in fault()


def drop_last_row(part):
    """As a careful script would, which mends all counts of what the part holds."""
    lines = part["rows/json"][:].tobytes().splitlines(keepends=True)
    part.attrs[f"finish_{json.loads(lines[-1])['finish']}"] -= 1
    recreate(part, "rows/json", np.frombuffer(b"".join(lines[:-1]), "u1"))
    for name in "record", "sample", "prompt_length", "token_start", "target_start":
        recreate(part, f"rows/{name}", part[f"rows/{name}"][:-1])
    part.attrs["row_count"] -= 1
    for noun in "token", "target":
        count = part.attrs[f"{noun}_count"] = part[f"rows/{noun}_start"][-1]
        for dataset in list(part[f"{noun}s"].values()):
            values = dataset[:count]
            recreate(part, dataset.name, values, chunks=values.shape)


def run_short_of_a_row(records, n, *, says_what_was_asked=True):
    job = ["--model", TEACHER, "--device=cpu", "--max-tokens=2", "-n", n, "-o", "out", "in.jsonl"]
    write_jsonl("in.jsonl", records)
    llmbatch(*job, "--overwrite")
    assert llmbatch("verify", "out").stderr == ""
    with edited() as part:
        drop_last_row(part)
        if not says_what_was_asked:
            del part.attrs["asked_row_count"]
    llmbatch(*job)  # which writes _SUCCESS anew


@pytest.mark.parametrize(
    ("own", "n", "message"),
    [
        ({}, 2, "asked for 5 rows, and it has 4; record 2 is the first with fewer completions"),
        ({"n": 3}, 1, "asked for 5 rows, and it has 4\n"),
        ({"n": 2}, 3, "asked for 6 rows, and it has 5"),
    ],
)
def test_a_missing_last_completion_is_noticed(own, n, message):
    run_short_of_a_row([{"text": "A cat."}, {"prompt": "Once"}, {"prompt": "The"} | own], n)
    assert message in fault()
    with pytest.raises(DataError, match=f"{PART} has . rows, and its records asked for"):
        Dataset("out")


def test_a_part_that_does_not_say_what_was_asked_gets_a_warning():
    records = [{"text": "A cat."}, {"prompt": "Once"}, {"prompt": "The"}]
    run_short_of_a_row(records, 2, says_what_was_asked=False)
    assert "the job's -n: 1, the first being record 2" in llmbatch("verify", "out").stderr


def test_each_row_names_the_file_of_its_own_record():
    inputs = [
        write_jsonl(name, [{"text": "A cat."}] * n)
        for name, n in zip("abcd", [1, 0, 2, 1], strict=True)
    ]
    llmbatch(
        "--model", TEACHER, "--device=cpu", "--part-rows=9", "--overwrite", "-o", "out", *inputs
    )
    llmbatch("verify", "out")
    with edited() as part:
        text = part["rows/json"][:].tobytes().replace(b'"file":"d"', b'"file":"c"')
        recreate(part, "rows/json", np.frombuffer(text, "u1"))
    assert '(record 3): its JSON has no valid "file"' in fault()


def test_a_chunk_without_a_checksum_is_a_fault():
    with h5py.File(PART, "r+") as part:
        recreate(part, ENTROPY, part[ENTROPY][:])
    assert "no checksum" in fault()


def flip(content, offset):
    return content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: flip(content, 100), "checksum"),
        (lambda content: flip(content, len(content) - 2), "checksum"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content + b"\0", "bytes past its end"),
        (lambda content: content[:0], "cannot read it as HDF5"),
    ],
)
def test_a_damaged_file_is_named(damage, message):
    PART.write_bytes(damage(PART.read_bytes()))
    # HDF5 1.10 leaks a header whose checksum is wrong.
    assert message in fault({"LSAN_OPTIONS": "detect_leaks=0"})


def test_every_faulty_part_is_named():
    other = Path("out/part-000001.h5")
    first, second = PART.read_bytes(), other.read_bytes()
    PART.write_bytes(second)
    other.write_bytes(first)
    write_output("other", settings={"seed": 1})
    shutil.copy("other/part-000002.h5", "out")
    said = fault()
    assert "part-000000.h5: it holds other records" in said
    assert "part-000001.h5: it holds other records" in said
    assert "part-000002.h5: it belongs to another job" in said


def test_missing_and_stray_parts_are_named():
    PART.rename("out/part-000003.h5")
    said = fault()
    assert "missing 1 of its 3 parts, though it has _SUCCESS: 0;" in said
    assert "part-000003.h5 is not a part of this job" in said


def test_success_must_exist_and_agree():
    path = Path("out/_SUCCESS")
    success = json.loads(path.read_text())
    success["parts"][1]["targets"] += 1
    path.write_text(json.dumps(success))
    assert "_SUCCESS does not agree" in fault()
    path.unlink()
    assert "_SUCCESS: No such file" in fault()


@pytest.mark.parametrize("command", ["verify", "status", "show"])
def test_what_is_no_output_folder_is_refused(command):
    def refusal(folder):
        return llmbatch(command, folder, status=2).stderr

    assert "does not exist" in refusal("nowhere")
    assert "has no manifest.json" in refusal(".")
    path = Path("out/manifest.json")
    text = path.read_text()
    path.write_text(text.replace('"format_version": 1', '"format_version": 2'))
    assert "out/manifest.json: it has format_version 2" in refusal("out")
    path.write_text(text[:200])
    assert "out/manifest.json: the manifest is damaged" in refusal("out")
