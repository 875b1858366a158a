"""Runs a command again and again under shims/fail_nth.c, which fails another call each time."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from subprocess import CompletedProcess

from .harness import BUILD, SANITIZER_ENVIRONMENT, llmbatch

RUNS_AT_ONCE = 6
# A failed job exits without freeing anything, so tracing its allocations would only cost time.
WITH_SHIM = ":verify_asan_link_order=0:detect_leaks=0:malloc_context_size=0"


@dataclass
class Fault:
    call: str
    path: Path  # of the call that failed
    folder: Path  # the run's own
    result: CompletedProcess


def faulty_runs(prepare, *, reading):
    """A Fault for each call that can fail. `prepare(folder)` gives a run's arguments, and the
    path under which calls are counted. Several run at a time, since much of each is waiting."""

    def run_with_fault(number):
        folder = Path(f"run{number}").resolve()
        arguments, watched = prepare(folder)
        env = {
            "LD_PRELOAD": BUILD / "tests/support/shims/fail_nth.so",
            "FAIL_FOLDER": Path(watched).resolve(),
            "FAIL_CALL": number,
            "ASAN_OPTIONS": SANITIZER_ENVIRONMENT["ASAN_OPTIONS"] + WITH_SHIM,
        } | ({"FAIL_READING": 1} if reading else {})
        return folder, llmbatch(*arguments, env=env, status=None)

    with ThreadPoolExecutor(RUNS_AT_ONCE) as pool:
        for first in count(1, RUNS_AT_ONCE):
            for folder, result in list(
                pool.map(run_with_fault, range(first, first + RUNS_AT_ONCE))
            ):
                injected = re.search(r"^fail_nth: (\w+) (.*)", result.stderr, re.MULTILINE)
                if not injected:
                    assert result.returncode == 0, result.stderr
                    return
                yield Fault(injected[1], Path(injected[2]), folder, result)
