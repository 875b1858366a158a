"""Writes expected/adapters.npz from PEFT, for test_lora.py.

usage: PYTHONPATH=tests python tests/e2e/make_expected_adapters.py
"""

import tempfile
from pathlib import Path

import numpy as np

from support import adapter_oracle
from support.adapters import EXPECTED, FILES, STORED, write_base


def main(folder):
    arrays = {}
    for case in STORED:
        base, adapter = write_base(folder / case, case), folder / f"{case}.lora"
        adapter_oracle.save_adapter(base, adapter, case, save_embedding_layers=False)
        members = adapter_oracle.expect(adapter_oracle.load(base, adapter))._asdict()
        members |= {name: np.fromfile(adapter / name, np.uint8) for name in FILES}
        arrays |= {f"{case}/{key}": value for key, value in members.items()}
    np.savez_compressed(EXPECTED, **arrays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
