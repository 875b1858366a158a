"""Writes expected/logprobs.npz from Transformers, for test_accuracy.py and test_sampling.py.

usage: PYTHONPATH=tests python tests/e2e/make_expected_logprobs.py
"""

import tempfile

import numpy as np

import oracle
import test_accuracy
import test_sampling
from accuracy import TOLERANCE, Expected
from checkpoints import VARIANTS, write_checkpoint


def accuracy_rows(model):
    scored, prompt = test_accuracy.SCORED, test_accuracy.PROMPT
    # Whole distributions are kept for the first target, those about a block's edge, and the last.
    logprobs = oracle.distributions(model, scored).numpy()
    yield Expected.from_distributions(scored, logprobs, [0, 63, 64, len(logprobs) - 1])

    tokens = oracle.greedy(model, prompt, test_accuracy.GENERATED)
    logprobs = oracle.distributions(model, tokens, len(prompt)).numpy()
    second, best = np.sort(logprobs)[:, -2:].T
    assert (best - second > 2 * TOLERANCE).all(), "a near tie: choose another prompt"
    yield Expected.from_distributions(tokens, logprobs, [0, len(logprobs) - 1])


def main():
    arrays = {}
    for name in VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            model = oracle.load(write_checkpoint(folder, name))
        for record, row in enumerate(accuracy_rows(model)):
            arrays |= {f"{name}/{record}/{key}": value for key, value in row._asdict().items()}
        if name == test_sampling.VARIANT:
            arrays["sampling"] = [
                oracle.sampling_odds(model, test_sampling.PROMPT, settings)
                for settings in test_sampling.SETTINGS
            ]
    test_accuracy.EXPECTED.parent.mkdir(exist_ok=True)
    np.savez_compressed(test_accuracy.EXPECTED, **arrays)


if __name__ == "__main__":
    main()
