"""What the nightly workflow takes from an inbox, night after night. This needs no Slurm."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.harness import BUILD, ROOT, TEACHER
from support.tables import needs_arrow, table_of, write_table

sys.path.insert(0, str(ROOT / "jobs/nightly"))
import freeze


def lines(*ids):
    return b"".join(b'{"id": %d, "text": "a cat"}\n' % n for n in ids)


def put(name, content, mode="wb"):
    """A file whose writer finished long ago."""
    path = Path("inbox", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode) as file:
        file.write(content)
    os.utime(path, (0, 0))
    return path


def night():
    """The ids in the runs that it made, and its complaints."""
    before, complaints, ids = set(Path("runs").iterdir()), [], []
    freeze.freeze(Path("inbox"), Path("runs"), Path("job.json"), complaints.append)
    for run in set(Path("runs").iterdir()) - before:
        for name in (run / "inputs.txt").read_text().splitlines():
            if name.endswith(".parquet"):
                ids += pq.read_table(name)["id"].to_pylist()
                continue
            content = Path(name).read_bytes()
            text = gzip.decompress(content) if name.endswith(".gz") else content
            ids += [json.loads(line)["id"] for line in text.splitlines()]
    return sorted(ids), "\n".join(map(str, complaints))


@pytest.fixture(autouse=True)
def _store(monkeypatch):
    monkeypatch.setenv("PATH", str(BUILD), prepend=":")
    Path("runs").mkdir()
    Path("job.json").write_text(json.dumps({"model": str(TEACHER)}))


def while_planning(monkeypatch, event):
    """Makes `event` happen once, between a file's copy and the end of the night."""

    def plan(*words, **options):
        monkeypatch.setattr(subprocess, "run", real)
        event()
        return real(*words, **options)

    real = subprocess.run
    monkeypatch.setattr(subprocess, "run", plan)


def test_any_name_is_taken_once():
    names = ["a b.jsonl", "$(touch x);*'\"`.jsonl", "-rf", "@list", "new\nline ", "語" * 85]
    names += ["a/b.jsonl", "a_b.jsonl", os.fsdecode(b"caf\xe9.JSONL")]
    for n, name in enumerate(names):
        put(name, lines(n))
    for name in (".rsync.jsonl.Ab12", "copy.jsonl.part", "copy.tmp", ".git/HEAD"):
        put(name, lines(99))
    put("_SUCCESS", b"")
    assert night() == (list(range(len(names))), "")
    assert night() == ([], "")


def test_a_file_that_is_being_written_waits(monkeypatch, capsys):
    put("a.jsonl", lines(0)).touch()
    assert night() == ([], "")
    assert "'a.jsonl': left for the next run" in capsys.readouterr().out
    put("a.jsonl", lines(1), "ab")
    while_planning(monkeypatch, lambda: put("a.jsonl", lines(2), "ab"))
    assert night() == ([], "'a.jsonl' was left out: it is being written")
    assert night() == ([0, 1, 2], "")


@pytest.mark.parametrize(("name", "pack"), [("a.jsonl", bytes), ("a.jsonl.gz", gzip.compress)])
def test_a_file_that_was_cut_holds_up_no_other_and_is_taken_once_whole(name, pack):
    whole = pack(lines(0, 1))
    put(name, whole[:-9])
    put("b.jsonl", lines(2))
    ids, complaints = night()
    assert ids == [2]
    assert complaints.startswith(f"'{name}' was left out: its plan failed:\n")
    assert name in complaints.partition("\n")[2]
    put(name, whole)
    assert night() == ([0, 1], "")
    put(name, pack(lines(3)), "ab")
    assert night() == ([3], "")


def test_bytes_that_were_taken_are_known_under_another_name(capsys):
    put("log", lines(0))
    put("twin", lines(0))
    assert night() == ([0], "")
    assert "'twin': skipping 27 of 27 bytes, which were taken as 'log'" in capsys.readouterr().out
    os.utime("inbox/log", (5, 5))
    assert night() == ([], "")
    put("log", lines(1), "ab").rename("inbox/log.1")
    assert night() == ([1], "")


@pytest.mark.parametrize("content", [lines(0, 7), lines(0), lines(0, 7, 8), lines(7, 0, 1)])
def test_a_rewritten_file_is_named_every_night(content):
    for n in (0, 1):
        put("a.jsonl", lines(n), "ab")
        assert night() == ([n], "")
    put("a.jsonl", content)  # with the old date, and in one case the old size
    for _ in range(2):
        ids, complaints = night()
        assert ids == []
        assert "'a.jsonl' was left out: it was rewritten" in complaints


def test_of_two_at_once_only_one_makes_a_run(monkeypatch):
    put("a.jsonl", lines(0))
    while_planning(monkeypatch, night)
    assert night() == ([0], "")
    assert [run.name for run in Path("runs").iterdir()] == ["000001"]


def test_what_cannot_be_read_is_named():
    assert "No such file or directory: 'inbox'" in night()[1]
    put("a.jsonl", lines(0))
    Path("inbox/link").symlink_to("nowhere")
    os.mkfifo("inbox/pipe")
    os.utime("inbox/pipe", (0, 0))
    ids, complaints = night()
    assert ids == [0]
    assert "'link' was left out" in complaints
    assert "'pipe' was left out" in complaints


def parquet(*ids):
    return write_table("rows", table_of([{"id": n, "text": "a cat"} for n in ids])).read_bytes()


@needs_arrow
def test_parquet_files_and_whole_datasets_are_taken():
    put("loose.parquet", parquet(1))
    put("cut.parquet", parquet(2)[:-1])
    put("set/README.md", b"# A dataset")
    put("set/data/train-00000-of-00002.parquet", parquet(3))
    ids, complaints = night()
    assert ids == [1] and "'cut.parquet' was left out" in complaints
    assert "'set' was left out" in complaints and "not 2" in complaints

    put("cut.parquet", parquet(2))
    late = put("set/data/train-00001-of-00002.parquet", parquet(4))
    os.utime(late)
    assert night() == ([2], "")
    os.utime(late, (0, 0))
    assert night() == ([3, 4], "")
    assert night() == ([], "")

    put("set/data/test-00000-of-00001.parquet", parquet(5))
    ids, complaints = night()
    assert not ids and "2 splits" in complaints
