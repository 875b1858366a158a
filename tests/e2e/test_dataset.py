"""The Python package's Dataset, against what h5py reads and what the store was given."""

import json
import multiprocessing
import pickle
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import llmbatch
from llmbatch import DataError, Dataset
from llmbatch._manifest import derive_job_id
from made_up_output import job_id_of, write_output
from support import harness


def keys(rows):
    return [(row["record"], row["sample"]) for row in rows]


def assert_rows(rows, expected):
    assert expected
    for row, other in zip(rows, expected, strict=True):
        numbers = other.record, other.sample, other.prompt_length
        assert (row["record"], row["sample"], row["prompt_length"]) == numbers
        for name, values in (other.targets | {"input_ids": other.tokens}).items():
            np.testing.assert_array_equal(row[name], values, name, strict=True)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def job(output, *options, model=harness.TEACHER):
    records = [{"prompt": "Once upon", "max_tokens": 9 - n, "n": 1 + n % 2} for n in range(8)]
    path = harness.write_jsonl("records.jsonl", records)
    options = ["--device", "cpu", "--part-rows", 4, "--ignore-eos", *options]
    harness.llmbatch("--model", model, *options, "-o", output, path)
    return harness.read_rows(output)


@pytest.mark.parametrize(
    "shape", [{}, {"top": "all"}, {"store": "float32"}, {"length": 2}, {"length": 900, "top": 50}]
)
def test_rows_are_what_was_stored(shape):
    expected = write_output("out", edges=(0, 2, 3, 9, 10), **shape)  # one part has only a reject
    rows = Dataset("out")
    assert len(rows) == len(expected)
    assert set(rows.columns) == {"input_ids", *expected[0].targets}
    assert_rows(rows, expected)
    assert_rows([rows[np.int32(i)] for i in range(-len(rows), len(rows))], expected * 2)
    assert_rows(rows.__getitems__([9, 0, 3, 9, 7]), [expected[i] for i in (9, 0, 3, 9, 7)])
    for outside in len(rows), -len(rows) - 1:
        with pytest.raises(IndexError, match=f"no row {outside} among 11"):
            rows[outside]


def reverse_rows(path):
    """The format lets a part's rows stand in any order."""
    with h5py.File(path, "r+") as part:
        for group, name in ("tokens", "rows/token_start"), ("targets", "rows/target_start"):
            start = part[name][:]
            for dataset in part[group].values():
                dataset[:] = np.concatenate(np.split(dataset[:], start[1:-1])[::-1])
            part[name][:] = start[-1] - start[::-1]
        for name in "rows/record", "rows/sample", "rows/prompt_length":
            part[name][:] = part[name][:][::-1]
        lines = part["rows/json"][:].tobytes().splitlines(keepends=True)
        part["rows/json"][:] = np.frombuffer(b"".join(lines[::-1]), np.uint8)


def test_a_real_job_comes_in_record_order():
    expected = job("out", "--mass", 0.9, "--draws", 3, "--kd-temperatures", "0.7,2")
    reverse_rows("out/part-000000.h5")
    with h5py.File("out/part-000000.h5") as part:
        assert np.any(np.diff(part["rows/record"]) < 0)
        rows = Dataset("out")  # while the user's own handle is open
        assert_rows(rows, expected)
    assert keys(rows.details()) == keys(rows)
    assert [row["text"] for row in rows.details()] == [row.json["text"] for row in expected]
    assert sorted(keys(rows.stream(buffer_bytes=1))) == keys(rows)
    assert_rows(rows.keep(harness.write_jsonl("kept", [{"record": 1}])), expected[1:3])
    assert rows.kd_temperatures == (0.7, 2)
    assert rows[0]["kd_temperatures"].tolist() == pytest.approx([0.7, 2])
    assert rows.manifests == [json.loads(Path("out/manifest.json").read_text())]
    assert rows.manifests[0]["version"] == llmbatch.__version__


def damage(path, name):
    with h5py.File(path) as part:
        chunk = part[name].id.get_chunk_info(0)
    content = bytearray(Path(path).read_bytes())
    content[chunk.byte_offset + chunk.size // 2] ^= 0x10
    Path(path).write_bytes(content)


def test_text_and_rejects_need_no_distributions():
    expected = write_output("out")
    for path in harness.part_paths("out"):
        damage(path, "targets/top_ids")
    rows = Dataset("out")
    for details, row in zip(rows.details(), expected, strict=True):
        counts = {
            "prompt_length": 2,
            "token_count": 8,
            "target_count": 6,
            "job_id": job_id_of("out"),
        }
        assert details == row.json | counts | {"record": row.record, "sample": row.sample}
    assert list(rows.rejects()) == [
        r | {"job_id": job_id_of("out")} for r in harness.read_rejects("out")
    ]
    tokens = [row["input_ids"].tolist() for row in rows.select_columns("input_ids")]
    assert tokens == [row.tokens.tolist() for row in expected]
    with pytest.raises(DataError, match="no column 'draw_ids'; there are input_ids, entropy"):
        rows.select_columns(["draw_ids"])


@pytest.mark.parametrize("name", ["targets/top_logprobs", "targets/entropy", "rows/record"])
def test_a_damaged_chunk_names_its_part(name):
    expected = write_output("out")
    damage("out/part-000001.h5", name)
    rows = Dataset("out")
    assert_rows([rows[0]], expected[:1])
    for reading in rows, rows.stream():
        with pytest.raises(DataError, match=r"cannot read .*out/part-000001\.h5"):
            list(reading)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda part: part.write_bytes(part.read_bytes()[:2000]), "cannot read"),
        (lambda part: part.write_bytes(b""), "cannot read"),
        (lambda part: part.unlink(), "No such file"),
        (lambda part: shutil.copy("other/part-000001.h5", part), "of another job"),
        (lambda part: shutil.copy("out/part-000000.h5", part), "0, and manifest.json says 4"),
    ],
)
def test_a_part_that_changes_is_named(fault, message):
    write_output("out")
    write_output("other", settings={"seed": 1})
    rows = Dataset("out")
    fault(Path("out/part-000001.h5"))
    with pytest.raises(DataError, match=message) as raised:
        list(rows)
    assert "out/part-000001.h5" in str(raised.value)


def test_subsets():
    expected = write_output("out")
    rows = Dataset("out")
    chosen = rows.select([9, -1, 2, 2, 0])
    assert_rows(chosen, [expected[i] for i in (9, -1, 2, 2, 0)])
    assert keys(chosen.details()) == keys(chosen)
    assert_rows(chosen.select(range(1, 3)), [expected[-1], expected[2]])
    assert_rows(rows.select([i % 3 == 0 for i in range(11)]), expected[::3])
    stopped = [row for row in expected if row.json["finish"] == "stop"]
    assert_rows(rows.filter(lambda row: row["finish"] == "stop"), stopped)
    nothing = rows.filter(lambda row: None)
    assert [*nothing, *nothing.details(), *nothing.stream(), *nothing.filter(bool)] == []
    with pytest.raises(IndexError, match="a mask of shape"):
        rows.select([True, False])
    with pytest.raises(TypeError, match="integers"):
        rows.select([1.5])


def test_a_file_of_kept_rows():
    write_output("out")
    rows = Dataset("out")
    lines = ['{"record": 9, "sample": 1.0, "score": 3}', "", '{"record": 1}', '{"record": 0}'] * 2
    Path("kept").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert keys(rows.keep("kept")) == [(0, 0), (1, 0), (1, 1), (9, 1)]
    assert keys(rows.select([10, 4, 1]).keep("kept")) == [(9, 1), (1, 0)]
    Path("none").touch()
    assert len(rows.keep("none")) == 0


def test_kept_rows_of_joined_folders():
    write_output("a")
    write_output("b", settings={"seed": 1})
    rows = Dataset(["a", "b"])
    graded = list(rows.details())[5::3]
    assert list(rows.keep(harness.write_jsonl("kept", graded)).details()) == graded
    with pytest.raises(DataError, match='kept:1: "job_id" is needed'):
        rows.keep(harness.write_jsonl("kept", [{"record": 0}]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"record": 2}', "kept:2: the data has no such row"),  # a reject
        (b'{"record": 10}', "kept:2: the data has no such row"),
        (b'{"record": 0, "sample": 1}', "kept:2: the data has no such row"),
        (b'{"record": 0, "job_id": "c"}', "kept:2: no folder has the job_id 'c'"),
        (b'{"id": "q1"}', "kept:2: expected an object such as"),
        (b"3", "kept:2: expected an object such as"),
        (b'{"record": "3"}', "kept:2: \"record\" is '3', not a whole number"),
        (b'{"record": true}', 'kept:2: "record" is True'),
        (b'{"record": 1, "sample": NaN}', 'kept:2: "sample" is nan'),
        (b"record,sample", "kept:2: not a line of JSON"),
        (b"\xff\xfe", "not text in UTF-8"),
    ],
)
def test_a_faulty_kept_row(line, message):
    write_output("out")
    Path("kept").write_bytes(b'{"record": 0}\n' + line)
    with pytest.raises(DataError, match=message):
        Dataset("out").keep("kept")


def test_joined_folders_take_the_widest_shape():
    narrow = write_output("narrow", top=3)
    wide = write_output("wide", top=5, store="float32", settings={"seed": 1})
    for row in narrow:
        ids, logprobs = row.targets["top_ids"], row.targets["top_logprobs"].astype("f4")
        row.targets["top_ids"] = np.pad(ids, [(0, 0), (0, 2)], constant_values=-1)
        row.targets["top_logprobs"] = np.pad(logprobs, [(0, 0), (0, 2)], constant_values=-np.inf)
    assert_rows(Dataset(["narrow", Path("wide")]), narrow + wide)


def test_folders_join_by_what_their_ids_mean():
    content = json.loads((harness.TEACHER / "tokenizer.json").read_text())
    for name in "resaved", "swapped":
        shutil.copytree(harness.TEACHER, f"{name}.model")
        Path(f"{name}.model/tokenizer.json").write_text(json.dumps(content, sort_keys=True))
        job(name, model=f"{name}.model")
        vocabulary = content["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    job("first")
    assert len(Dataset(["first", "resaved"])) == 24
    write_output("bare", vocab=958)
    for other in "swapped", "bare":
        with pytest.raises(DataError, match=f"first and .*{other}: their teachers' tokenizers"):
            Dataset(["first", other])
    with pytest.raises(DataError, match="had no tokenizer"):
        Dataset("bare").check_tokenizer(None)


def test_folders_that_store_other_things_do_not_join():
    job("first")
    for option, value in ("--logprobs", "all"), ("--draws", "2"), ("--kd-temperatures", "0.7"):
        job(value, option, value)
        with pytest.raises(DataError, match=f"{option} is .* in .*first and {value} in"):
            Dataset(["first", value])


def test_an_unfinished_folder_is_read_only_on_request():
    expected = write_output("out")
    left = [row for row in expected if not 4 <= row.record < 8]
    for removed, message in (
        ("part-000001.h5", "it has 2 of 3 parts;"),
        ("_SUCCESS", "it has 2 of 3 parts and no _SUCCESS"),
    ):
        Path("out", removed).unlink()
        with pytest.raises(DataError, match=f"unfinished: {message}.*allow_unfinished=True"):
            Dataset("out")
        assert_rows(Dataset("out", allow_unfinished=True), left)
    for path in harness.part_paths("out"):
        path.unlink()
    assert list(Dataset("out", allow_unfinished=True)) == []


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: edit_json("out/manifest.json", format_version=2), "2, .* a later llmbatch"),
        (lambda: edit_json("out/manifest.json", format="other"), "not written by llmbatch"),
        (lambda: edit_json("out/_SUCCESS", job_id="b"), "_SUCCESS is of another job"),
        (lambda: edit_json("out/_SUCCESS", parts=[]), "_SUCCESS is damaged"),
        (lambda: Path("out/_SUCCESS").write_text(""), "_SUCCESS is damaged"),
        (lambda: Path("out/manifest.json").unlink(), "it has no manifest.json"),
        (lambda: shutil.rmtree("out"), "it does not exist"),
    ],
)
def test_refused_folders(fault, message):
    write_output("out")
    fault()
    with pytest.raises(DataError, match=message):
        Dataset("out")


def test_ten_thousand_parts_open_without_being_read():
    expected = write_output("out", edges=(0, 1))
    (manifest,) = Dataset("out").manifests
    del manifest["checksum"]
    manifest["inputs"][0]["records"] = 10_000
    (edge,) = manifest["parts"]
    manifest["parts"] = [
        edge | {"record_start": n, "record_end": n + 1, "offset": n} for n in range(10_000)
    ]
    manifest["job_id"] = derive_job_id(manifest)
    Path("out/manifest.json").write_text(json.dumps(manifest))
    with h5py.File("out/part-000000.h5", "r+") as part:
        part.attrs["job_id"] = np.bytes_(manifest["job_id"])
    (counts,) = json.loads(Path("out/_SUCCESS").read_text())["parts"]
    totals = {name: count * 10_000 for name, count in counts.items()}
    edit_json("out/_SUCCESS", job_id=manifest["job_id"], parts=[counts] * 10_000, **totals)
    for n in range(1, 10_000):
        Path(f"out/part-{n:06}.h5").touch()  # reading one would fail
    rows = Dataset("out")
    assert (len(rows), len(rows.stream(world_size=3))) == (10_000, 3334)
    assert_rows(rows.keep(harness.write_jsonl("kept", [{"record": 0}])), expected)


def test_reading_takes_no_lock_keeps_no_file_and_imports_no_torch():
    write_output("out", edges=range(41))
    script = """if True:
        import os, sys, llmbatch
        before = os.listdir("/proc/self/fd")
        rows = iter(llmbatch.Dataset("out"))
        next(rows)
        assert os.listdir("/proc/self/fd") == before
        assert len(list(rows)) == 39 and "torch" not in sys.modules
    """
    tracer = ["strace", "-qq", "-o", "trace", "-e", "trace=flock,fcntl,openat"]
    settings = {"PYTHONPATH": harness.ROOT / "src/python", "HDF5_USE_FILE_LOCKING": "TRUE"}
    harness.run([*tracer, sys.executable, "-c", script], env=settings)
    trace = Path("trace").read_text()
    assert "part-000039.h5" in trace
    assert "flock(" not in trace
    assert "SETLK" not in trace


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_other_processes_read_after_the_parent(start):
    expected = write_output("out")
    rows = Dataset("out")
    assert_rows(rows, expected)
    with multiprocessing.get_context(start).Pool(4) as pool:
        assert_rows(pool.map(rows.__getitem__, range(len(rows))), expected)


def test_a_dataset_outlives_its_working_folder(monkeypatch):
    expected = write_output("out")
    rows = pickle.dumps(Dataset("out"))
    monkeypatch.chdir("out")
    assert_rows(pickle.loads(rows), expected)
