"""Whichever write, sync, close or link fails, the job says so, leaves no bad part, and resumes."""

import re
from pathlib import Path

from support.faults import faulty_runs
from support.harness import TEACHER, assert_same_output, llmbatch, part_paths, write_jsonl

JOB = ["--model", TEACHER, "--device", "cpu", "--max-tokens", 2, "--part-rows", 2, "in.jsonl"]
JOB += ["--max-reject-fraction", 1]
FILES = ("_SUCCESS", "manifest.json", "part-000000.h5", "part-000001.h5")


def names(folder):
    return tuple(sorted(path.name for path in folder.iterdir()))


def test_every_failed_call_is_survived():
    write_jsonl("in.jsonl", [{"prompt": "Once"}, {"text": "A cat sat."}, {}])
    llmbatch(*JOB, "-o", "clean")
    failed_calls = set()
    resumed = set()
    for fault in faulty_runs(lambda folder: ([*JOB, "-o", folder], folder), reading=False):
        folder, result = fault.folder, fault.result
        failed_calls.add(fault.call)
        if "may take this job for dead" in result.stderr:  # only its heartbeat failed
            assert (result.returncode, names(folder)) == (0, FILES), result.stderr
            continue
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

    assert failed_calls >= {"write", "sync", "close", "link"}
    assert len(resumed) > len(FILES)
