"""Writes expected/logprobs.npz from Transformers, for test_accuracy.py and test_sampling.py.

usage: PYTHONPATH=tests python tests/e2e/make_expected_logprobs.py
"""

import tempfile
from pathlib import Path

import numpy as np

import test_accuracy
import test_sampling
from support import oracle
from support.accuracy import TOLERANCE, Expected
from support.checkpoints import write_checkpoint
from support.variants import VARIANTS


def accuracy_rows(model):
    scored, prompt = test_accuracy.SCORED, test_accuracy.PROMPT
    # Whole distributions are kept for the first target, those about a block's edge, and the last.
    logprobs = oracle.distributions(model, scored).numpy()
    kept = [0, 63, 64, len(logprobs) - 1]
    yield Expected.from_distributions(scored, logprobs, kept, oracle.near_ties(model, scored))

    tokens = oracle.greedy(model, prompt, test_accuracy.GENERATED)
    logprobs = oracle.distributions(model, tokens, len(prompt)).numpy()
    second, best = np.sort(logprobs)[:, -2:].T
    assert (best - second > 2 * TOLERANCE).all(), "a near tie: choose another prompt"
    ties = oracle.near_ties(model, tokens, len(prompt))
    yield Expected.from_distributions(tokens, logprobs, [0, len(logprobs) - 1], ties)


def models(folder):
    for name, variant in VARIANTS.items():
        made = write_checkpoint(folder / name, name)
        if variant.scheme:
            made = oracle.widened(made, folder / f"{name}.widened", variant.scheme)
        yield name, oracle.load(made)
    for name in test_accuracy.ROUNDED:
        yield f"{name}.fp8", oracle.load(oracle.rounded(folder / name, folder / f"{name}.fp8"))
    for name in test_accuracy.ROUNDED_CACHE:
        yield f"{name}.fp8-cache", oracle.round_cache(oracle.load(folder / name))


def main(folder):
    arrays = {}
    for name, model in models(folder):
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
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
