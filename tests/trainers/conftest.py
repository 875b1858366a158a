"""The real trainers train the teacher on its own export, at a learning rate of 0.

Each needs an environment of its own, so these are run by hand: see docs/exports.md.
"""

import os

import pytest

from support.exports import teacher_job

os.environ |= {"HF_HUB_OFFLINE": "1", "AXOLOTL_DO_NOT_TRACK": "1", "TORCHDYNAMO_DISABLE": "1"}


@pytest.fixture(params=["1", "0.999"], ids="mass-{}".format)
def job(request):
    return teacher_job("out", "--logprobs", 256, "--mass", request.param)
