"""The nightly workflow in jobs/nightly, as cron runs it."""

import json
import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from support.harness import PROGRAM, ROOT, TEACHER, read_rows, write_jsonl
from support.small_jobs import wait_until

PACKAGE = {"PYTHONPATH": ROOT / "src/python"}


def deliver(name, ids):
    Path("in box").mkdir(exist_ok=True)
    path = write_jsonl(f"in box/{name}", [{"id": n, "text": "The cat says meow."} for n in ids])
    os.utime(path, (0, 0))
    Path("job.json").write_text(
        json.dumps({"model": str(TEACHER), "device": "cpu", "part_rows": 2})
    )


def nightly(store, tasks):
    script = ROOT / "jobs/nightly/nightly.py"
    return [sys.executable, script, "in box", store, "--config=job.json", f"--tasks={tasks}"]


def before(cluster, program, lines):
    """An environment in which these lines of shell run before the program."""
    real = PROGRAM if program == "llmbatch" else shutil.which(program)
    shim = Path(f"shims-{len(list(Path().glob('shims-*')))}", program).resolve()
    shim.parent.mkdir()
    shim.write_text(f'#!/bin/sh\n{lines}\nexec "{real}" "$@"\n')
    shim.chmod(0o755)
    return PACKAGE | {"PATH": f"{shim.parent}:{cluster.env['PATH']}"}


def queue(cluster):
    return cluster.run("squeue", "--noheader", "--format=%j").stdout.split()


def drain(cluster):
    wait_until(lambda: not queue(cluster), "the queue to empty", pause=0.2)


def published(store):
    """The ids in each published folder."""
    folders = sorted(Path(store, "published").iterdir())
    assert all((folder / "report.html").stat().st_size > 0 for folder in folders)
    return [[row.json["id"] for row in read_rows(folder)] for folder in folders]


def test_each_record_is_published_once_however_the_nights_overlap(cluster):
    store = "the 100%j $tore"
    command = nightly(store, tasks=2)
    deliver("a b; $(c) *.jsonl", [0, 1, 2])
    cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    try:
        # Neither submits until both have found the queue empty.
        meet = "touch met.$PPID; until [ $(ls met.* | wc -l) = 2 ]; do sleep 0.05; done"
        env = before(cluster, "sbatch", meet)
        with ExitStack() as stack:
            twins = [stack.enter_context(cluster.started(*command, env=env)) for _ in range(2)]
            assert [(t.communicate(timeout=60)[1], t.returncode) for t in twins] == [("", 0)] * 2
        assert len(queue(cluster)) == 2  # one array and its publisher
        prepared = json.loads(Path(store, "runs/000001/out/manifest.json").read_text())
        assert (prepared["first_task"], prepared["shard_count"]) == (1, 2)

        Path("in box/a b; $(c) *.jsonl").unlink()
        deliver("second.jsonl", [3])
        assert "run 000001 is still queued" in cluster.run(*command, env=PACKAGE).stdout
        assert len(queue(cluster)) == 4
        Path("job.json").write_text("{}")  # a run has its own copy
    finally:
        cluster.run("scontrol", "update", "PartitionName=main", "State=UP")
    drain(cluster)
    assert published(store) == [[0, 1, 2], [3]]

    shutil.rmtree(f"{store}/published/000001.logprobs")
    quiet = cluster.run(*command, env=PACKAGE)
    assert (quiet.stdout, quiet.stderr, queue(cluster)) == ("", "", [])


def test_the_next_night_finishes_what_failed_at_any_stage(cluster):
    Path("broken").mkdir()
    Path("broken/llmbatch.py").write_text("raise SystemExit(1)")
    damage = '[ "$1" != verify ] || truncate --size=-99 "$4/part-000000.h5"'
    # For each stage, a store of its own: how it fails, and the exit codes of the two nights.
    faults = {
        "freeze": (before(cluster, "llmbatch", "kill -KILL $PPID"), -9, 0),
        "submit": (before(cluster, "sbatch", "exit 1"), 1, 0),
        "submit-last": (before(cluster, "sbatch", 'case "$*" in *afterany*) exit 1; esac'), 1, 1),
        "array": (before(cluster, "llmbatch", '[ "$1" != --shard ] || exit 1'), 0, 1),
        "verify": (before(cluster, "llmbatch", damage), 0, 1),
        "report": ({"PYTHONPATH": Path("broken").resolve()}, 0, 1),
        "rename": (before(cluster, "mv", "exit 1"), 0, 1),
    }
    deliver("a.jsonl", [0, 1, 2])
    for stage, (env, status, _) in faults.items():
        cluster.run(*nightly(stage, tasks=1), env=env, status=status)
    drain(cluster)
    assert [stage for stage in faults if published(stage)] == []

    Path("verify/runs/000001/out/part-000000.h5").unlink()  # as verify's message says
    for stage, (_, _, status) in faults.items():
        said = cluster.run(*nightly(stage, tasks=1), env=PACKAGE, status=status).stderr
        assert ("run 000001 failed and is resumed" in said) == bool(status)
    drain(cluster)
    assert {stage: published(stage) for stage in faults} == {stage: [[0, 1, 2]] for stage in faults}
