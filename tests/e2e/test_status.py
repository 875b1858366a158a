"""status on finished and unfinished folders."""

import json
import os
import socket
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

import llmbatch as package
from made_up_output import REASON, write_output
from support.harness import (
    TEACHER,
    llmbatch,
    part_paths,
    read_rejects,
    read_rows,
    started,
    write_jsonl,
)
from support.small_jobs import gpus, on_mock_gpus, stray_files, wait_until


def status(*options):
    return llmbatch("status", "out", *options).stdout


def test_figures_of_a_job_are_those_that_h5py_reads():
    records = [{"prompt": "Once"}, {"text": "A cat sat."}, {}, {"prompt": "The", "n": 2}, {}]
    write_jsonl("in.jsonl", records)
    job = ["--model", TEACHER, "-o", "out", "--max-tokens", 3, "--part-rows", 2, "in.jsonl"]
    llmbatch(*job, status=3)
    rows = read_rows("out")
    reported = json.loads(status("--json"))
    assert Counter(reported.pop("finish")) == Counter(row.json["finish"] for row in rows)
    assert reported == {
        "job_id": json.loads(Path("out/manifest.json").read_text())["job_id"],
        "complete": True,
        "parts": 3,
        "parts_done": 3,
        "missing_parts": [],
        "shard_count": 1,
        "missing_shards": [],
        "resubmit": "",
        "records": 5,
        "records_done": 5,
        "rows": 4,
        "tokens": sum(len(row.tokens) for row in rows),
        "targets": sum(len(row.targets["position"]) for row in rows),
        "rejects": 2,
        "bytes": sum(path.stat().st_size for path in part_paths("out")),
        "left_out": [],
        "running": False,
        "tokens_per_second": 0,
        "seconds_left": None,
        "jobs": [],
        "after": [],
        "skipped_records": 0,
    }
    assert [json.loads(line) for line in status("--rejects").splitlines()] == read_rejects("out")
    assert "state     complete\n" in status()
    llmbatch("verify", "out", status=3)


def test_missing_parts_give_the_shards_to_resubmit():
    write_output("out", edges=range(13), shard_count=5)
    for part in (0, 7, 8, 9, 10):
        Path(f"out/part-{part:06}.h5").unlink()
    text = status()
    assert "state     unfinished\n" in text
    assert "parts     7 of 12\nmissing   0,7-10\nresubmit  --array=0,2-4 " in text
    reported = json.loads(status("--json"))
    assert not reported["complete"]
    assert reported["missing_parts"] == [0, 7, 8, 9, 10]
    assert (reported["missing_shards"], reported["resubmit"]) == ([0, 2, 3, 4], "0,2-4")


def test_the_tasks_that_status_names_complete_an_array():
    def run_tasks(array, tasks, step=1):
        known = {"MIN": min(array), "MAX": max(array), "COUNT": len(array), "STEP": step}
        for task in tasks:
            env = {f"SLURM_ARRAY_TASK_{key}": n for key, n in (known | {"ID": task}).items()}
            job = ["--model", TEACHER, "-o", "out", "--part-rows", 1, "--shard", "array"]
            llmbatch(*job, "in.jsonl", env=env)

    write_jsonl("in.jsonl", [{"text": "A cat sat."}] * 5)
    run_tasks([10, 12, 14], [10, 14], step=2)
    assert "missing   1,4\nresubmit  --array=12 with --shard array\n" in status()
    run_tasks([12], [12])
    assert json.loads(status("--json"))["complete"]


def test_a_folder_without_success_is_unfinished():
    write_output("out")
    Path("out/_SUCCESS").unlink()
    assert "only _SUCCESS is missing" in status()
    assert not json.loads(status("--json"))["complete"]


def test_rejects_are_json_that_cannot_steer_a_terminal():
    write_output("out")
    lines = status("--rejects").split("\n")[:-1]
    assert [json.loads(line)["reason"] for line in lines] == [REASON, REASON]
    assert all(line.isprintable() for line in lines)


def test_an_unreadable_part_is_named():
    write_output("out")
    Path("out/part-000001.h5").write_text("damaged")
    assert "part-000001.h5" in llmbatch("status", "out", status=1).stderr


def slow_task(small_job, share):
    """Four steps a second, each of one token."""
    rows = [{"prompt_token_ids": [1], "max_tokens": 100}] * 6
    rows = Path("in.jsonl") if Path("in.jsonl").exists() else write_jsonl("in.jsonl", rows)
    job = [*small_job.settings, rows, "--ignore-eos", "--part-rows", 1, "-o", "out"]
    array = {"SLURM_ARRAY_JOB_ID": 77, "SLURM_ARRAY_TASK_ID": share}
    words = on_mock_gpus(*job, "--max-num-seqs", 1, "--shard", f"{share}/2")
    return job, started(words, env=gpus(1, "slow") | array)


@pytest.mark.threads
def test_a_running_task_is_told_from_a_dead_one(small_job):
    def both_have_a_rate():
        reported = Path("out/manifest.json").exists() and json.loads(status("--json"))
        rates = [task["tokens_per_second"] for task in reported["jobs"]] if reported else []
        return len(rates) == 2 and all(rates) and reported

    with ExitStack() as stack:
        launches = [slow_task(small_job, share) for share in (0, 1)]
        job = launches[0][0]
        tasks = [stack.enter_context(launch) for _, launch in launches]
        reported = wait_until(both_have_a_rate, "both tasks' rates", pause=0.2)
        assert reported["running"]
        assert reported["seconds_left"] == max(task["seconds_left"] for task in reported["jobs"])
        assert 2 <= reported["tokens_per_second"] <= 10
        assert [
            (task["state"], task["shard"], task["slurm_job"], task["host"], task["process"])
            for task in reported["jobs"]
        ] == [("working", n, f"77_{n}", socket.gethostname(), tasks[n].pid) for n in (0, 1)]

        tasks[1].kill()
        tasks[1].wait()
        # Its clock, and the file's date, were far ahead.
        [dead] = Path("out").glob(".llmbatch-*0000000200000001.tmp")
        dead.write_text(json.dumps(json.loads(dead.read_text()) | {"time": "2099-01-01"}))
        os.utime(dead, (4e9, 4e9))
        lines = status().splitlines()
        assert lines[1].startswith("running   1 job, ")
        assert "shard 0/2, Slurm job 77_0 on " in lines[2]
        assert "tokens/s, " in lines[2]
        assert lines[3].startswith("dead      1 job, ")
        assert "shard 1/2, Slurm job 77_1 on " in lines[4]
    # The first has been stopped by a signal, which is no death.
    reported = json.loads(status("--json"))
    assert not reported["running"]
    assert [(task["state"], task["shard"]) for task in reported["jobs"]] == [("dead", 1)]

    llmbatch(*job, "--device=cpu", "--shard", "1/3")
    assert dead.exists()
    assert len(package.Dataset("out", allow_unfinished=True)) == 2
    assert "missing" in llmbatch("verify", "out", status=1).stderr
    llmbatch(*job, "--device=cpu", "--seed=1", "--overwrite")
    assert not stray_files("out")


def test_the_share_done_goes_by_work_and_not_by_records(small_job):
    """The stand-in hangs after a step that has done the 50 short rows, and 50 of 2,050 tokens."""
    rows = write_jsonl("in.jsonl", [{"input_ids": [1, 2]}] * 50 + [{"input_ids": [1] * 201}] * 10)
    job = [*small_job.settings, rows, "-o", "out", "--max-num-batched-tokens", 50]
    with started(on_mock_gpus(*job, "--part-rows", 25), env=gpus(1, "hang")):
        wait_until(Path("out/manifest.json").exists, "the manifest")
        [task] = wait_until(
            lambda: [t for t in json.loads(status("--json"))["jobs"] if t["tokens_per_second"]],
            "the first step",
        )
    assert 1 <= task["percent"] <= 10
