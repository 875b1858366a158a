"""This build stores the same bits as the one that TEST_OTHER_PROGRAM names.

For a change that should alter no result. TEST_DRY_RUN=1 compares the two on the CPU.
"""

import os
from typing import NamedTuple

import pytest

from gpu_jobs import chosen, run_jobs
from records import random_records
from shapes import DUMMY, write_shape, write_variant
from support.harness import assert_same_rows
from support.variants import GPU_VARIANTS, VARIANTS

OTHER = os.environ.get("TEST_OTHER_PROGRAM")
pytestmark = pytest.mark.skipif(not OTHER, reason="TEST_OTHER_PROGRAM names no other build")


class Case(NamedTuple):
    model: str
    shards: int
    option: str = "--dtype=auto"

    def __str__(self):
        return f"{self.model}-tp{self.shards}-{self.option.split('=')[1]}"


# The head sizes of the tiny variants, and published widths with random weights.
HEAD_SIZES = {name: [64, 128][index % 2] for index, name in enumerate(VARIANTS)} | {"gemma3": 256}
WIDE = ["Llama-3-8B", "Qwen3-30B-A3B", "Gemma-2-9B"]
CASES = [Case(name, shards) for name in [*GPU_VARIANTS, *WIDE] for shards in (1, 2)]
CASES += [Case(name, 1, "--quantization=fp8") for name in WIDE]
OPTIONS = ["--targets=all", "--ignore-eos", "--top-p=0.9", "--draws=4", "--kd-temperatures=2"]


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    arguments = {}
    for case in chosen(request, "case"):
        folder = tmp_path_factory.mktemp("model")
        options = [*OPTIONS, f"--tp={case.shards}", case.option]
        if case.model in VARIANTS:
            write_variant(folder, case.model, HEAD_SIZES[case.model])
        else:
            write_shape(folder, case.model)
            options.append(DUMMY)
        arguments[case] = (folder, random_records(8 if case.shards == 1 else 3), *options)
    return run_jobs(arguments), run_jobs(arguments, program=OTHER)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_same_bits(jobs, case):
    ours, theirs = (by_case[case] for by_case in jobs)
    if "is not supported; these are" in str(theirs.exception()):
        pytest.skip("the other build lacks this family")
    assert_same_rows(ours.result(), theirs.result())
