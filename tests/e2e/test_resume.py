"""Whose folder it is, resuming it, and sharing it among jobs and array tasks."""

import gzip
import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.checkpoints import write_checkpoint
from support.harness import (
    assert_same_output,
    command,
    llmbatch,
    part_paths,
    read_rows,
    started,
    write_jsonl,
)
from support.small_jobs import (
    mixed_records,
    only_error,
    stray_files,
    traced_calls,
    wait_for_parts,
    wait_until,
)


@pytest.fixture
def job(small_job):
    """Runs the small job into ./out."""

    def run_job(*arguments, **options):
        return llmbatch(*small_job.arguments, "--device=cpu", "-o", "out", *arguments, **options)

    return run_job


@pytest.fixture
def finished(small_job):
    return Path(shutil.copytree(small_job.expected, "out"))


def part_numbers():
    return [int(path.stem.removeprefix("part-")) for path in part_paths("out")]


def array_task(task, first, last, count, step=1):
    values = {"ID": task, "MIN": first, "MAX": last, "COUNT": count, "STEP": step}
    return {f"SLURM_ARRAY_TASK_{name}": value for name, value in values.items()}


@pytest.mark.threads
def test_only_the_missing_parts_are_made_again(small_job, job, finished):
    for path in part_paths(finished)[2::3]:
        path.unlink()
    kept = {path: path.stat().st_mtime_ns for path in part_paths(finished)}
    assert "2 to do" in job("--part-rows", 5, "--refill", ranks=3).stderr
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert_same_output("out", small_job.expected)
    assert "loading" not in job().stderr
    llmbatch("verify", "out", "--max-reject-fraction", 0.5)


def test_earlier_runs_rejects_count_towards_the_exit_code(job, finished):
    part_paths(finished)[0].unlink()
    assert "1 of 24 records were rejected" in job("--max-reject-fraction", 0.04, status=3).stderr
    job("--max-reject-fraction", 0.042)


def test_another_tensor_parallel_size_is_allowed_and_warned_of(job, finished):
    part_paths(finished)[0].unlink()
    assert "tensor-parallel size 1, and goes on" in job("--tp", 2, ranks=2).stderr


def test_a_resume_adopts_the_tensor_parallel_size(job):
    job("--tp", 2, "--shard", "0/2", ranks=2)
    assert "1 replica of 2 shards" in job("--shard", "1/2", ranks=2).stderr


@pytest.mark.parametrize(
    ("arguments", "difference"),
    [
        (["--logprobs", 5], "--logprobs is 5 and was 4"),
        (["--temperature", 0.7, "-n", 2], "--temperature is 0.7 and was 1.0; -n is 2 and was 1"),
        (["--limit", 5], "--limit is 5 and was off"),
        (["--load-format", "dummy"], "weights differ"),
    ],
)
def test_other_settings_are_refused_by_name(small_job, job, finished, arguments, difference):
    assert difference in only_error(job(*arguments, status=2, ranks=2).stderr)
    assert_same_output(finished, small_job.expected)


def test_a_refusal_says_whether_there_are_parts_to_lose(job, finished):
    assert "has no part" not in job("--seed=1", status=2).stderr
    for path in [*part_paths(finished), finished / "_SUCCESS"]:
        path.unlink()
    assert "has no part" in job("--seed=1", status=2).stderr


def test_other_weights_and_templates_are_refused_but_a_moved_model_is_not(small_job, job, finished):
    other = write_checkpoint("other", "qwen3", seed=1)
    assert "weights differ" in job("--model", other, status=2).stderr
    Path("own.jinja").write_text("{{ messages[0].content }}")
    assert "chat template differs" in job("--chat-template", "own.jinja", status=2).stderr
    job("--model", shutil.copytree(small_job.model, "moved"))


def test_an_input_is_known_by_its_content(small_job, finished):
    part_paths(finished)[5].unlink()
    content = small_job.input.read_bytes()
    Path("edited.jsonl").write_bytes(content.replace(b"row 11", b"row 12"))
    Path("packed.jsonl.gz").write_bytes(gzip.compress(content))
    job = [*small_job.settings, "--device=cpu", "-o", "out"]
    assert "content of the input edited.jsonl" in llmbatch(*job, "edited.jsonl", status=2).stderr
    llmbatch(*job, "packed.jsonl.gz")
    assert_same_output("out", small_job.expected)


def test_overwrite_replaces_only_llmbatchs_files(job, finished):
    (finished / "notes.txt").write_text("mine")
    assert "--overwrite" in job("--limit", 4, "--shard", "0/2", "--overwrite", status=2).stderr
    job("--limit", 4, "--overwrite")
    assert {row.record for row in read_rows("out")} == {0, 1, 2, 3}
    assert stray_files("out") == ["notes.txt"]


def test_removing_many_large_parts_is_no_stall(job, finished):
    parts = [word for path in part_paths(finished) for word in ("-P", path)]
    slowly = ["strace", "-f", "-o", "trace", *parts, "-e", "inject=/^unlink:delay_enter=500000"]
    job("--limit", 1, "--overwrite", "--timeout", 3, wrapper=slowly)
    assert len(traced_calls("trace", "unlink", "unlinkat")) * 0.5 > 3


def paused(call, when, path):
    """A wrapper that holds a job for three seconds as it enters or exits `call` on `path`."""
    return [
        "strace",
        "-f",
        "-o",
        "trace",
        "-P",
        path,
        "-e",
        f"inject=/^{call}:delay_{when}=3000000",
    ]


def test_overwrite_removes_a_part_that_the_old_job_publishes_meanwhile(small_job, finished):
    job = [*small_job.arguments, "--device=cpu", "-o", "out", "--seed=1", "--overwrite"]
    with started(command(*job, wrapper=paused("unlink", "enter", "out/manifest.json"))) as process:
        wait_until(lambda: not part_paths(finished), "the parts to go")
        shutil.copy(part_paths(small_job.expected)[3], finished)
        stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 0, stderr
    llmbatch("verify", "out", "--max-reject-fraction", 0.5)


def test_weights_that_are_cut_as_they_load_end_the_job_with_a_message(small_job):
    model = Path(shutil.copytree(small_job.model, "model"))
    job = [*small_job.arguments, "--device=cpu", "-o", "out", "--model", model]
    with started(command(*job, wrapper=paused("link", "exit", "out/manifest.json"))) as process:
        wait_until(Path("out/manifest.json").exists, "the manifest")
        (model / "model.safetensors").write_bytes(b"")
        stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert "the weights or an Arrow input were cut short" in only_error(stderr)
    assert not stray_files("out")


def test_a_job_that_loses_its_folder_after_its_last_part_leaves_it_alone(small_job, job):
    job("--limit", 1, "-o", "other")
    share = [*small_job.arguments, "--device=cpu", "-o", "out", "--shard", "0/8"]
    with started(command(*share, wrapper=paused("link", "exit", "out/part-000000.h5"))) as process:
        wait_for_parts("out")
        Path("out").rename("old")
        Path("other").rename("out")
        stderr = process.communicate(timeout=120)[1]
    llmbatch("verify", "out")
    assert process.returncode == 1
    assert "not this job's folder" in only_error(stderr)


def test_parts_without_a_manifest_are_not_taken_for_ours(job, finished):
    (finished / "manifest.json").unlink()
    assert "no manifest" in job(status=2).stderr


def test_only_rank_0_reads_the_input_and_a_restart_reads_only_its_parts(small_job, tmp_path):
    records = [record | {"padding": "x" * 400_000} for record in mixed_records(30)]
    rows = write_jsonl(tmp_path / "large.jsonl", records)
    job = [*small_job.settings, rows, "--device=cpu", "--part-rows", 1, "-o", "out"]
    llmbatch(*job)
    for path in part_paths("out")[-2:]:
        path.unlink()
    trace = ["strace", "-ff", "-qq", "-P", rows, "-e", "trace=read,pread64", "-o", "trace"]
    llmbatch(*job, ranks=2, wrapper=trace)
    logs = [traced_calls(log, "read", "pread64") for log in Path().glob("trace.*")]
    assert sum(map(bool, logs)) == 1
    read = sum(int(line.rpartition("= ")[2]) for log in logs for line in log)
    assert 800_000 < read < rows.stat().st_size / 3


def test_jobs_that_race_for_one_folder_harm_nothing(small_job):
    job = [*small_job.settings, small_job.input, "--device=cpu", "-o", "out"]
    with ExitStack() as stack:
        racers = [stack.enter_context(started(command(*job, "--part-rows", n))) for n in (1, 2, 5)]
        for racer in racers:
            stderr = racer.communicate(timeout=120)[1]
            assert racer.returncode == 0, stderr
    assert_same_output("out", small_job.expected)
    assert not stray_files("out")


def test_shards_share_one_folder(small_job, job):
    assert "others are not" in job("--shard", "1/3").stderr
    assert part_numbers() == [1, 4, 7]
    assert not Path("out/_SUCCESS").exists()
    job("--shard", "2/3")
    job("--shard", "0/3")
    assert Path("out/_SUCCESS").exists()
    assert_same_output("out", small_job.expected)


def test_a_resubmitted_index_does_its_own_share(job):
    job("--shard", "array", env=array_task(12, 10, 16, 4, step=2))
    assert part_numbers() == [1, 5]
    assert json.loads(llmbatch("status", "--json", "out").stdout)["resubmit"] == "10,14,16"
    job("--shard", "array", env=array_task(16, 10, 16, 3))
    assert part_numbers() == [1, 3, 5, 7]
    job("--shard", "array", env=array_task(10, 10, 10, 1))
    assert part_numbers() == [0, 1, 3, 4, 5, 7]
    assert "--array=0-2" in job("--shard", "array", env=array_task(11, 10, 16, 3), status=2).stderr


def test_neighbouring_indices_are_a_resubmission_unless_they_start_at_the_first(job):
    job("--shard", "array", env=array_task(0, 0, 7, 8))
    job("--shard", "array", env=array_task(3, 3, 4, 2))
    assert part_numbers() == [0, 3]
    job("--shard", "array", env=array_task(1, 0, 1, 2))
    assert part_numbers() == [0, 1, 3, 5, 7]


def test_a_sparse_array_cannot_begin_a_job(job):
    """Slurm gives --array=1,5,9 the step 1, so a task cannot tell it from 1,2,9."""
    assert "not one range" in job("--shard", "array", env=array_task(5, 1, 9, 3), status=2).stderr
    assert "sbatch --array" in job("--shard", "array", status=2).stderr
    assert not Path("out").exists()


def test_an_array_is_never_implied(small_job, job):
    job(env=array_task(1, 0, 3, 4))
    assert len(part_numbers()) == small_job.part_count


def test_planned_parts_give_every_replica_of_every_shard_some_work(small_job):
    job = [*small_job.settings, small_job.input, "--device=cpu", "--workers-per-device", 2]
    llmbatch(*job, "--shard", "0/3", "-o", "out")
    assert len(json.loads(Path("out/manifest.json").read_text())["parts"]) >= 6


def test_a_job_resumed_on_another_day_renders_the_first_days_date(small_job):
    Path("dated.jinja").write_text("{{ strftime_now('%d %B %Y') }}")
    write_jsonl("chats.jsonl", [{"messages": [{"role": "user", "content": "?"}]}] * 2)
    job = [*small_job.settings, "chats.jsonl", "--device=cpu", "--chat-template", "dated.jinja"]
    llmbatch(*job, "--max-tokens", 1, "--part-rows", 1, "--shard", "0/2")
    path = Path("chats.logprobs/manifest.json")
    manifest = json.loads(path.read_text()) | {"date": "2001-02-03T23:59:59Z"}
    del manifest["checksum"]
    path.write_text(json.dumps(manifest))
    llmbatch(*job, "--max-tokens", 1, env={"TZ": "Asia/Tokyo"})
    write_jsonl("text.jsonl", [{"text": "03 February 2001"}])
    expected = json.loads(llmbatch("tokenize", "--model", small_job.model, "text.jsonl").stdout)
    assert read_rows("chats.logprobs")[1].tokens[:-1].tolist() == expected["input_ids"]
