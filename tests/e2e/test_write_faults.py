"""Whichever write, sync, close or link fails, the job says so, leaves no bad part, and resumes."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from support.harness import (
    BUILD,
    SANITIZER_ENVIRONMENT,
    TEACHER,
    assert_same_output,
    llmbatch,
    part_paths,
    write_jsonl,
)

JOB = ["--model", TEACHER, "--device", "cpu", "--max-tokens", 2, "--part-rows", 2, "in.jsonl"]
JOB += ["--max-reject-fraction", 1]
FILES = ("_SUCCESS", "manifest.json", "part-000000.h5", "part-000001.h5")
RUNS_AT_ONCE = 6
# A failed job exits without freeing anything, so tracing its allocations would only cost time.
WITH_SHIM = ":verify_asan_link_order=0:detect_leaks=0:malloc_context_size=0"


def run_with_fault(call):
    folder = Path(f"out{call}")
    env = {
        "LD_PRELOAD": BUILD / "tests/support/shims/fail_nth.so",
        "FAIL_FOLDER": folder.resolve(),
        "FAIL_CALL": call,
        "ASAN_OPTIONS": SANITIZER_ENVIRONMENT["ASAN_OPTIONS"] + WITH_SHIM,
    }
    return folder, llmbatch(*JOB, "-o", folder, env=env, status=None)


def runs_with_faults():
    """Several at a time, since much of such a short job is spent waiting."""
    with ThreadPoolExecutor(RUNS_AT_ONCE) as pool:
        for first in count(1, RUNS_AT_ONCE):
            yield from list(pool.map(run_with_fault, range(first, first + RUNS_AT_ONCE)))


def names(folder):
    return tuple(sorted(path.name for path in folder.iterdir()))


def test_every_failed_call_is_survived():
    write_jsonl("in.jsonl", [{"prompt": "Once"}, {"text": "A cat sat."}, {}])
    llmbatch(*JOB, "-o", "clean")
    failed_calls = set()
    resumed = set()
    for folder, result in runs_with_faults():
        injected = re.search(r"^fail_nth: (\w+)", result.stderr, re.MULTILINE)
        if not injected:
            break
        failed_calls.add(injected[1])
        assert result.returncode == 1, result.stderr
        assert re.search(f"error: .*{folder}.*No space left on device", result.stderr)
        assert set(names(folder)) <= set(FILES)
        for path in part_paths(folder):
            assert path.read_bytes() == Path("clean", path.name).read_bytes(), path

        # Most faults leave the same files behind, and one resume stands for those.
        if names(folder) not in resumed:
            resumed.add(names(folder))
            llmbatch(*JOB, "-o", folder)
            assert names(folder) == FILES
            assert_same_output(folder, "clean")
            llmbatch("verify", folder, "--max-reject-fraction", 1)

    assert result.returncode == 0, result.stderr
    assert failed_calls >= {"write", "sync", "close", "link"}
    assert len(resumed) > len(FILES)
