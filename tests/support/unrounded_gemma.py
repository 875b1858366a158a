"""A job on Gemma 3 that version 0.1.0 began, which did not round the embedding scale.

Its manifest, beside this file, is never made again.
"""

import shutil
from pathlib import Path

from support.checkpoints import random_tokens, write_checkpoint

HIDDEN_SIZE = 136  # bfloat16 takes its root from 11.662 to 11.6875
RECORDS = [{"input_ids": random_tokens(500, seed)} for seed in range(24)]
OPTIONS = ["--logprobs=all", "--store=float32", "--max-model-len=512"]


def write_model(folder):
    return write_checkpoint(folder, "gemma3", head_size=64, hidden_size=HIDDEN_SIZE)


def begin_folder(folder):
    Path(folder).mkdir()
    shutil.copy(Path(__file__).with_suffix(".json"), Path(folder, "manifest.json"))
    return folder
