"""compute-sanitizer finds nothing in small jobs, and their bits are the same without it."""

import pytest

from gpu_jobs import DRY_RUN, chosen, run_jobs
from records import MANY_RECORDS
from shapes import write_variant
from support.harness import assert_same_rows

# A variant's head size, and the job's options.
JOBS = {
    "qwen3-yarn": (128, []),
    "fp8-blocks": (64, ["--draws=50", "--kd-temperatures=0.5,2", "--mass=0.9"]),
    "gemma2": (256, []),
    "gemma4-moe": (256, []),
    "gpt-oss": (64, []),
    "qwen3.5": (256, []),
    "fp8-deepseek-v3": (128, []),
}
SANITIZER = [] if DRY_RUN else ["compute-sanitizer", "--error-exitcode", 9]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    records = [record | {"top_k": 50, "min_p": 0.01} for record in MANY_RECORDS[:6]]
    batch = ["--max-num-seqs=8", "--max-num-batched-tokens=150", "--refill"]
    jobs = {}
    for name in chosen(request, "name"):
        head_size, options = JOBS[name]
        model = write_variant(tmp_path_factory.mktemp("model"), name, head_size)
        jobs[name] = (model, [*records, MANY_RECORDS[18]], *batch, *options)
    return run_jobs(jobs, wrapper=SANITIZER), run_jobs(jobs)


@pytest.mark.parametrize("name", JOBS)
def test_compute_sanitizer_finds_nothing(runs, name):
    assert_same_rows(*(jobs[name].result() for jobs in runs))
