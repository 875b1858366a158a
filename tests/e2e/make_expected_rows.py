"""Writes expected/rows.json.gz from Transformers, for test_input.py.

usage: PYTHONPATH=tests python tests/e2e/make_expected_rows.py
"""

import gzip
import json
import tempfile
from pathlib import Path

from support.harness import TEACHER
from support.row_oracle import expected_rows
from support.row_shapes import TRIALS, example_records, model_for
from support.row_spellings import record_pairs
from test_input import EXPECTED_PATH


def main():
    rows = {}
    for name, trial in TRIALS.items():
        with tempfile.TemporaryDirectory() as scratch:
            model = model_for(trial, TEACHER, Path(scratch))
            rows[name] = expected_rows(model, example_records(), trial)
    with tempfile.TemporaryDirectory() as scratch:
        model = model_for(TRIALS["rich"], TEACHER, Path(scratch))
        meant = [record for _, record in record_pairs().values()]
        rows["spellings"] = expected_rows(model, meant, TRIALS["rich"])
    EXPECTED_PATH.write_bytes(gzip.compress(json.dumps(rows).encode(), mtime=0))


if __name__ == "__main__":
    main()
