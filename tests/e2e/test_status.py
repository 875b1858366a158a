"""status on finished and unfinished folders."""

import json
from collections import Counter
from pathlib import Path

from made_up_output import REASON, write_output
from support.harness import TEACHER, llmbatch, part_paths, read_rejects, read_rows, write_jsonl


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
