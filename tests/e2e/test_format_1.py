"""A folder that version 0.1.0 wrote, which every later version must open. Never make it again."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import llmbatch as package
from support.harness import TEACHER, llmbatch, read_rejects, read_rows

STORED = Path(__file__).parent / "format-1"
SHA256 = {
    "_SUCCESS": "3cbf6dcd10846469b8c3dc84e54a777d2d119dbd19cf8b4f4340c29d203a4011",
    "manifest.json": "eb6ea777574991fb70faa0320c2358c8c56f2d01d4ce2398c7fe970bba0be037",
    "part-000000.h5": "ce5358550bc41887f19a785a1d2a47d75fdb05c92a98ab09a543fb785e95e921",
    "part-000001.h5": "e2f1d17bfcfff2774d02cad53df5434f9be4d6ddf2882e675767bee72e9e169d",
}
JOB = "--logprobs 8 --mass 0.999 --draws 4 --kd-temperatures 2 --max-tokens 16 --device cpu"
ONE_REJECT = ["--max-reject-fraction", 0.2]


@pytest.fixture(autouse=True)
def copied(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def test_it_is_as_it_was_written():
    found = {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in Path("out").iterdir()}
    assert found == SHA256


def test_verify_and_status_count_all_of_it():
    verified = llmbatch("verify", "out", *ONE_REJECT).stdout
    assert "5 records, 5 rows, 34 targets, 1 reject" in verified
    status = json.loads(llmbatch("status", "--json", "out").stdout)
    assert status["complete"]
    assert status["tokens"] == sum(len(row.tokens) for row in read_rows("out"))


def test_show_spells_its_tokens():
    shown = llmbatch("show", "out", "--record", 0, "--model", TEACHER).stdout
    assert shown.count('id "capital" (rows.jsonl:1)') == 2
    assert '" Paris" -0.023 0.190 97.7% " Paris" 0.5% " Rome"' in " ".join(shown.split())
    assert "not valid JSON" in llmbatch("show", "out", "--record", 2, "--model", TEACHER).stdout


def test_the_reader_gives_what_h5py_finds():
    rows = package.Dataset("out")
    for row, details, stored in zip(rows, rows.details(), read_rows("out"), strict=True):
        np.testing.assert_array_equal(row["input_ids"], stored.tokens)
        for name, values in stored.targets.items():
            np.testing.assert_array_equal(row[name], values, name)
        assert stored.json.items() <= details.items()
    assert [reject["line"] for reject in rows.rejects()] == [3]


def test_its_job_resumes():
    Path("out/part-000001.h5").unlink()
    Path("out/_SUCCESS").unlink()
    llmbatch("--model", TEACHER, *JOB.split(), *ONE_REJECT, "-o", "out", "rows.jsonl")
    llmbatch("verify", "out", *ONE_REJECT)
    assert read_rejects("out") == read_rejects(STORED / "out")
    for row, stored in zip(read_rows("out"), read_rows(STORED / "out"), strict=True):
        np.testing.assert_array_equal(row.tokens, stored.tokens)
        np.testing.assert_allclose(row.targets["logprob"], stored.targets["logprob"], atol=1e-3)
