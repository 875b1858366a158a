"""Runs `python -m llmbatch` on jobs of the demo teacher, and reads what it exported."""

import io
import json
import sys
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from llmbatch.__main__ import main
from support.harness import ROOT, TEACHER, llmbatch, run, write_jsonl

PACKAGE = [sys.executable, "-m", "llmbatch"]
PACKAGE_ENVIRONMENT = {"PYTHONPATH": ROOT / "src/python", "OPENBLAS_NUM_THREADS": 1}


def chat(*turns):
    roles = ["user", "assistant"]
    return {"messages": [{"role": roles[i % 2], "content": turn} for i, turn in enumerate(turns)]}


# Targets at the end of a row, in its middle, all over it, and one alone.
RECORDS = [
    chat("What is the capital of France?") | {"n": 2, "id": "capital"},
    chat("What is 7 plus 5?", "It is 12.", "What does a duck say?", "A duck says hello."),
    {"text": "Once upon a time a fox found a lantern.", "id": 7, "source": {"page": 1.5}},
    chat("Tell me a short story about a fox and a lantern.") | {"max_tokens": 9},
    {"input_ids": [40, 41, 42, 43], "labels": [-100, -100, 42, -100]},
    {"prompt": "The capital of", "max_tokens": 4},
    chat("What is the capital of Japan?", "It is Tokyo.", "What is the opposite of fast?"),
]


def teacher_job(folder, *options, records=RECORDS, status=0):
    given = write_jsonl(f"{folder}.jsonl", records)
    settings = ["--model", TEACHER, "--device", "cpu", "--threads", 1, "--temperature", 0]
    llmbatch(*settings, "--part-rows", 3, *options, "-o", folder, given, status=status)
    return folder


def package(*arguments, status=0, wrapper=None):
    """Returns what the command said. It runs in this process, for speed, without a `wrapper`."""
    if wrapper is not None:
        return run([*wrapper, *PACKAGE, *arguments], env=PACKAGE_ENVIRONMENT, status=status).stderr
    with redirect_stderr(io.StringIO()) as said:
        assert main([str(argument) for argument in arguments]) == status, said.getvalue()
    return said.getvalue()


def export(form, *arguments, to="exported", **options):
    return package("export", "--format", form, "-o", to, *arguments, **options)


def _read_file(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def read_export(folder="exported"):
    return [record for path in sorted(Path(folder).iterdir()) for record in _read_file(path)]


def shift_export(folder, *columns):
    """Moves these columns of every row one token on, as a wrong alignment would."""
    for path in Path(folder).iterdir():
        records = [
            record | {name: np.roll(record[name], 1, axis=0).tolist() for name in columns}
            for record in _read_file(path)
        ]
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(records, pq.read_schema(path)), path)
        else:
            write_jsonl(path, records)
