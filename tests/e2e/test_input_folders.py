"""Folders as input. tests/reference/test_datasets.py has those that `datasets` itself writes."""

import gzip
import json
from pathlib import Path

import pytest

from support.harness import TEACHER, llmbatch, read_rows
from support.tables import needs_arrow, table_of, write_table

TWO_SUBSETS = "---\nconfigs:\n- config_name: easy\n- config_name: 'hard'\n---\n"
TWO_SPLITS = """---
configs:
- config_name: default
  data_files:
  - split: tuning
    path:
    - "d/a*.jsonl"
    - d/b.jsonl
  - path:
    - d/c.jsonl
    split: held
  - split: both
    path: [d/b.jsonl, d/c.jsonl]
---
"""


def make_folder(files, folder="data"):
    """A name alone gives a file with one record, whose text is that name."""
    for entry in files:
        name, content = entry if isinstance(entry, tuple) else (entry, {"text": f"In {entry}"})
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith((".parquet", ".arrow")):
            write_table(path, table_of([content]), "stream" if "arrow" in name else "parquet")
        else:
            text = (content if isinstance(content, str) else json.dumps(content)).encode()
            path.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    return folder


def files_read(*inputs):
    lines = llmbatch("tokenize", "--text", "--model", TEACHER, *inputs).stdout.splitlines()
    return [line.split()[-1].rstrip("⟧") for line in lines]


def test_a_folder_of_json_gives_its_files_in_the_order_of_their_names():
    wanted = ["B.JSONL", "a.jsonl.gz", "a/z.ndjson", "b.json", "contest.jsonl"]
    others = ["README.md", "a.jsonl.md5", ".cache/x.jsonl", "_temporary/x.jsonl", "config.json"]
    make_folder([*reversed(wanted), *others])
    Path("list").write_text("data/a\n")
    assert files_read("data", "@list") == [*wanted, "a/z.ndjson"]


@pytest.mark.parametrize(
    ("others", "named"),
    [(["b.CSV"], "b.CSV"), (["z.xlsx", "b.tsv.gz"], "b.tsv.gz and more tables")],
)
def test_tables_that_cannot_be_read_are_not_left_out_in_silence(others, named):
    done = llmbatch("tokenize", "--model", TEACHER, make_folder(["a.jsonl", "notes.txt", *others]))
    assert len(done.stdout.splitlines()) == 1
    assert done.stderr.count(f"warning: data has {named}, which llmbatch cannot read") == 1


@pytest.mark.parametrize(("where", "name"), [(".", "data//"), ("data", ".")])
def test_the_output_is_named_after_the_folder_and_is_never_read_as_input(where, name):
    make_folder(["a.jsonl", "b.jsonl"])
    for _ in range(2):
        llmbatch("--model", TEACHER, "--device=cpu", name, cwd=where)
    output = Path(where, "data.logprobs")
    assert [Path(row.json["file"]).name for row in read_rows(output)] == ["a.jsonl", "b.jsonl"]


@needs_arrow
def test_a_download_of_one_split_of_one_subset():
    wanted = [f"hard/train-0000{n}-of-00002-9f{n}.parquet" for n in range(2)]
    make_folder([*wanted, ("README.md", TWO_SUBSETS), "statistics.json", ".gitattributes"])
    assert files_read("data") == wanted


@pytest.mark.parametrize("wanted", [["d/a1.jsonl", "d/b.jsonl"], ["d/b.jsonl", "d/c.jsonl"]])
def test_a_download_of_one_split_that_the_card_declares(wanted):
    assert files_read(make_folder([*wanted, ("README.md", TWO_SPLITS)])) == wanted


def test_a_dataset_in_the_cache_of_the_hub():
    make_folder([("refs/main", "new"), "snapshots/old/a.jsonl", "blobs/12"])
    Path("data/snapshots/new").mkdir()
    Path("data/snapshots/new/a.jsonl").symlink_to("../../blobs/12")
    assert files_read("data") == files_read("data/snapshots/new") == ["blobs/12"]
    Path("data/snapshots/new/b.jsonl").symlink_to("../../blobs/34")
    assert "b.jsonl" in llmbatch("plan", "--model", TEACHER, "data", status=2).stderr


@needs_arrow
def test_a_saved_dataset_has_the_files_that_its_state_lists():
    state = {"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}
    make_folder([("state.json", state), "a.arrow", "b.arrow", "cache-1.arrow"], "data/train")
    make_folder([("dataset_dict.json", {"splits": ["train"]})])
    assert files_read("data") == files_read("data/train") == ["b.arrow", "a.arrow"]
    Path("data/train/a.arrow").unlink()
    assert "a.arrow" in llmbatch("plan", "--model", TEACHER, "data", status=2).stderr


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            ["d/test_sft-00000-of-00001.parquet", "d/train_sft-00000-of-00001.parquet"],
            "name the files or the folder of one: d/test_sft-*-of-00001, d/train_sft-*",
        ),
        (["my_dev.jsonl", "train1.jsonl"], "validation (my_dev.jsonl), train (train1.jsonl)"),
        (["test/train.jsonl", "train/a.jsonl"], "test (test/train.jsonl), train (train/a.jsonl)"),
        (["rows.jsonl", "rows.eval.jsonl"], "test (rows.eval.jsonl), one without a name"),
        ([("dataset_dict.json", {"splits": ["train", "held"]})], "folder of one: train, held"),
        ([("README.md", TWO_SUBSETS), "easy/train.jsonl", "hard/train.jsonl"], "one: easy, hard"),
        (
            [("README.md", TWO_SPLITS), "d/a1.jsonl", "d/b.jsonl", "d/c.jsonl"],
            "one: tuning (d/a1.jsonl and more), held (d/c.jsonl), both (d/b.jsonl and more)",
        ),
        (["a-00000-of-00003.jsonl", "a-00002-of-00003.jsonl"], "2 files named a-*-of-00003, not 3"),
        (["a.jsonl", "a.parquet"], "two formats, such as a.jsonl and a.parquet"),
        (["a.jsonl", "b.jsonl.part"], "b.jsonl.part, which seems unfinished"),
        (["a.jsonl", ("b.jsonl.bz2", "BZh9")], "bzip2"),
        (["a.csv"], "no file named"),
    ],
)
def test_a_folder_that_is_not_one_whole_split_is_refused(files, message):
    said = llmbatch("--model", TEACHER, "--device=cpu", make_folder(files), status=2).stderr
    assert message in said
    assert not Path("data.logprobs").exists()
