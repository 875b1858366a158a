"""The scan of the input: in parallel, ahead of the job, once, and over files that change."""

import gzip
import json
import shutil
from itertools import accumulate
from pathlib import Path

import pytest

from support.harness import (
    TEACHER,
    assert_same_output,
    assert_same_rows,
    command,
    llmbatch,
    part_paths,
    read_rows,
    started,
    write_jsonl,
)
from support.small_jobs import (
    gpus,
    mixed_records,
    on_mock_gpus,
    only_error,
    stray_files,
    traced_calls,
    wait_until,
)
from test_format_1 import JOB as STORED_JOB
from test_format_1 import STORED
from test_resume import array_task

STAMPS = ".llmbatch-stamps.json"
FILE_RECORDS = [3, 0, 1, 40, 2, 2, 0, 25, 7]


@pytest.fixture
def settings(small_job):
    return [*small_job.settings, "--device=cpu", "-o", "out"]


def manifest(folder="out"):
    return json.loads(Path(folder, "manifest.json").read_text())


def part_sizes(folder="out"):
    return [part["record_end"] - part["record_start"] for part in manifest(folder)["parts"]]


def write_files(counts=FILE_RECORDS, padding=0):
    """Files of each kind that together hold mixed_records()."""
    records = [record | {"padding": "x" * padding} for record in mixed_records(sum(counts))]
    paths = []
    for n, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True)):
        paths.append(write_jsonl(f"{n}.jsonl", records[end - count : end]))
        if n % 4 == 3:
            paths[n].write_bytes(gzip.compress(paths[n].read_bytes()))
        elif n % 4 == 2 and count:
            paths[n].write_text(json.dumps(records[end - count : end], indent=1))
    return paths


def files_read(*arguments, **options):
    """Runs llmbatch, and returns the bytes that it read of each input."""
    trace = ["strace", "-ff", "-qq", "-y", "-e", "trace=pread64", "-o", "trace"]
    llmbatch(*arguments, wrapper=trace, **options)
    read = {}
    for log in Path().glob("trace.*"):
        for line in traced_calls(log, "pread64"):
            name = Path(line.partition("<")[2].partition(">")[0]).name
            if name.endswith(".jsonl"):
                read[name] = read.get(name, 0) + int(line.rpartition("= ")[2])
        log.unlink()
    return read


@pytest.mark.threads
@pytest.mark.parametrize(
    "cut", [[], ["--part-rows", 6], ["--gpus", 3], ["--gpus", 3, "--limit", 50]], ids=str
)
def test_the_parts_of_many_files_do_not_depend_on_the_threads(settings, cut):
    files = write_files()
    llmbatch("prepare", *settings, *cut, *files, "--threads", 1, "-o", "alone")
    llmbatch("prepare", *settings, *cut, *files, "--threads", 5)
    for key in ("job_id", "inputs", "workload", "parts"):
        assert manifest()[key] == manifest("alone")[key]
    sizes = part_sizes()
    if "--gpus" in cut:
        assert len(sizes) == 12
    else:
        assert sizes == ([6] * 13 + [2] if cut else [80])

    # The job checks each part's hash as it reads.
    limit = cut[2:]
    llmbatch(*settings, *limit, *files)
    llmbatch(*settings, *limit, write_files([80])[0], "-o", "one")
    rows, expected = read_rows("out"), read_rows("one")
    for row in rows + expected:
        del row.json["line"]
    assert_same_rows(rows, expected)


def test_a_large_job_has_parts_of_two_minutes_however_its_files_are_sized(small_job):
    def prepare(name, counts):
        row = {"prompt_token_ids": [1], "max_tokens": 100}
        files = [write_jsonl(f"{name}{n}.jsonl", [row] * count) for n, count in enumerate(counts)]
        llmbatch("prepare", "--model", TEACHER, "--gpu-tflops", 0.001, *files, "-o", name)
        return part_sizes(name)

    whole = prepare("one", [6000])
    usual = whole[1]
    assert len(whole) > 10
    small, large = prepare("small", [30] * 200), prepare("large", [2000] * 3)
    assert sum(small) == sum(large) == 6000
    assert all(abs(size - usual) <= 30 for size in small[:-1])
    assert len(whole) <= len(large) <= len(whole) + 3
    assert max(large) <= 2 * usual


def test_the_job_id_and_the_hashes_are_those_of_the_first_release():
    stored = manifest(STORED / "out")
    job = ["prepare", "--model", TEACHER, *STORED_JOB.split()]
    llmbatch(*job, STORED / "rows.jsonl", "-o", "out", "--part-rows", part_sizes(STORED / "out")[0])
    assert manifest()["job_id"] == stored["job_id"]
    for part, known in zip(manifest()["parts"], stored["parts"], strict=True):
        assert part.items() >= known.items()
    llmbatch(*job, *[STORED / "rows.jsonl"] * 3, "-o", "thrice", "--threads", 3)
    assert [i["hash"] for i in manifest("thrice")["inputs"]] == [stored["inputs"][0]["hash"]] * 3


def test_the_first_bad_file_is_named_whatever_the_threads(settings):
    files = write_files([1, 3000, 1, 1])
    files[1].write_bytes(gzip.compress(files[1].read_bytes())[:-20])
    files[3].write_bytes(files[3].read_bytes()[:-20])
    for threads in (1, 4):
        stderr = llmbatch("prepare", *settings, *files, "--threads", threads, status=2).stderr
        assert "1.jsonl is a gzip archive that is cut short" in only_error(stderr)
    assert not Path("out").exists()


@pytest.mark.parametrize("preparing", [["prepare"], ["plan", "--prepare"]], ids=" ".join)
def test_a_task_of_a_prepared_array_reads_only_its_own_parts(settings, preparing):
    files = write_files([2, 2, 2])
    llmbatch(*preparing, *settings, *files, "--array", "10-14:2%2", "--part-rows", 2)
    assert json.loads(llmbatch("status", "--json", "out").stdout)["resubmit"] == "10,12,14"
    task = array_task(12, 12, 12, 1)
    assert files_read(*settings, *files, "--shard", "array", env=task).keys() == {"1.jsonl"}
    assert [path.name for path in part_paths("out")] == ["part-000001.h5"]


def test_prepare_sizes_parts_for_every_replica_of_every_task():
    rows = write_jsonl("in.jsonl", [{"input_ids": [1, 2, 3]}] * 960)
    job = ["prepare", "--model", TEACHER, rows, "--gpus", 4, "--tp", 2]
    llmbatch(*job, "-o", "out")
    llmbatch(*job, "-o", "array", "--array", "0-2")
    llmbatch(*job, "-o", "shards", "--shard", "0/3")
    assert part_sizes() == [120] * 8
    assert part_sizes("array") == part_sizes("shards") == [40] * 24
    assert "sized for larger GPUs" in llmbatch(*job, "-o", "small", "--gpu-memory", 1).stderr
    assert "not one range" in llmbatch(*job, "-o", "no", "--array", "1,5,9", status=2).stderr
    assert "such as 0-15" in llmbatch(*job, "--array", "3-1", status=2).stderr


def test_prepare_keeps_its_own_job_and_replaces_another_only_if_told(small_job, settings):
    job = [*settings, small_job.input, "--array", "0-1"]
    shutil.copytree(small_job.expected, "out")
    llmbatch("prepare", *job, "--overwrite")
    assert "--seed is 1" in llmbatch("prepare", *job, "--seed=1", status=2).stderr
    assert_same_output("out", small_job.expected)
    llmbatch("prepare", *job, "--seed=1", "--overwrite")
    assert [path.name for path in Path("out").iterdir()] == ["manifest.json"]


def test_a_prepared_folder_is_begun_by_its_first_part_and_not_by_the_guess(small_job, settings):
    job = [*settings, small_job.input, "--workers-per-device", 2]
    llmbatch("prepare", *job, "--part-rows", 8, "--tp", 2)
    first = llmbatch(*job, "--shard", "0/3").stderr
    assert "2 replicas of 1 shard" in first
    assert "was begun on" not in first
    assert "size 1, and goes on" in llmbatch(*job, "--shard", "1/3", "--tp", 2).stderr


def slow_reading(path, seconds):
    delay = f"inject=pread64:delay_enter={int(seconds * 1e6)}"
    return ["strace", "-f", "-o", "trace", "-P", Path(path).resolve(), "-e", delay]


def wait_for_reading():
    wait_until(lambda: Path("trace").exists() and traced_calls("trace", "pread64"), "the scan")


def test_a_job_stops_scanning_when_a_manifest_appears(settings):
    files = write_files([1, 100], padding=260_000)
    job = [*settings, *files, "--part-rows", 1, "--shard", "0/200"]
    with started(command(*job, wrapper=slow_reading(files[1], 0.5))) as process:
        wait_for_reading()
        llmbatch("prepare", *job)
        stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 0, stderr
    assert "stops scanning" in stderr
    assert len(traced_calls("trace", "pread64")) < 50
    assert len(part_paths("out")) == 1


def test_an_input_that_grows_during_the_scan_is_refused(settings):
    files = write_files([1, 4], padding=260_000)
    with started(command("prepare", *settings, *files, wrapper=slow_reading(files[1], 0.4))) as job:
        wait_for_reading()
        files[0].write_text(files[0].read_text() * 2)
        stderr = job.communicate(timeout=120)[1]
    assert job.returncode == 2
    assert "0.jsonl has grown from" in only_error(stderr)


def test_a_folder_without_hard_links_is_found_before_the_scan(small_job, settings):
    no_links = ["strace", "-f", "-y", "-o", "trace", "-e", "inject=/^link:error=EPERM"]
    job = [*settings, small_job.input, "-o", "new/out"]
    assert "hard links" in only_error(llmbatch(*job, wrapper=no_links, status=1).stderr)
    assert not [line for line in traced_calls("trace", "pread64") if small_job.input.name in line]
    assert [path.name for path in Path().iterdir()] == ["trace"]


@pytest.mark.threads
@pytest.mark.parametrize("limit", [[], ["--limit", 7]], ids=str)
def test_only_a_touched_file_is_hashed_again_and_only_once(settings, limit):
    files = write_files([3, 3, 3])
    prepare = ["prepare", *settings, *limit]
    llmbatch(*prepare, *files)
    assert files_read(*prepare, *files) == {}
    files[0].chmod(0o400)
    files[2].touch()
    assert files_read(*prepare, *files).keys() == {"0.jsonl", "2.jsonl"}
    copies = [files[0], shutil.copy(files[1], "copy.jsonl"), files[2]]
    assert files_read(*prepare, *copies).keys() == {"copy.jsonl"}
    assert files_read(*prepare, *files) == files_read(*prepare, *copies) == {}

    llmbatch(*settings, *limit, *files)
    llmbatch("verify", "out", "--max-reject-fraction", 0.5)
    assert stray_files("out") == [STAMPS]
    files[0].chmod(0o600)
    files[0].write_text(files[0].read_text().replace("row 2", "row 3"))
    for _ in range(2):
        assert "content of the input 0.jsonl" in llmbatch(*prepare, *files, status=2).stderr
    llmbatch(*settings, *limit, *files, "--overwrite")
    assert not stray_files("out")


@pytest.mark.parametrize("text", ["", "[]", '{"job_id": "", "stamps": 3}'])
def test_damaged_stamps_only_cost_the_hashing(settings, text):
    files = write_files([3])
    llmbatch("prepare", *settings, *files)
    files[0].touch()
    Path("out", STAMPS).write_text(text)
    assert files_read("prepare", *settings, *files).keys() == {"0.jsonl"}
    assert files_read("prepare", *settings, *files) == {}


def grow(path):
    with path.open("ab") as file:
        file.write(b'{"input_ids": [1, 2]}\n')


def shrink(path):
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size * 2 // 3)


@pytest.mark.parametrize(
    ("change", "changed", "status", "said"),
    [
        (shrink, 0, 1, "error: the input has changed since the job began: 0.jsonl has shrunk"),
        (shrink, 1, 1, "error: the input has changed since the job began: 1.gz has shrunk"),
        (grow, 1, 1, "error: the input has changed since the job began: 1.gz has grown"),
        (grow, 0, 0, "warning: the input has changed since the job began: 0.jsonl has grown"),
    ],
)
def test_an_input_that_changes_size_under_the_job_is_named(
    small_job, change, changed, status, said
):
    row = {"input_ids": [1, 2], "padding": "x" * 300_000}
    files = [write_jsonl("0.jsonl", [row] * 9), Path("1.gz")]
    files[1].write_bytes(gzip.compress(b'{"input_ids": [1, 2]}\n'))
    job = [*small_job.settings, *files, "-o", "out", "--part-rows", 1]
    job += ["--max-num-seqs", 1, "--max-num-batched-tokens", 2]
    with started(on_mock_gpus(*job), env=gpus(1, "slow")) as process:
        wait_until(Path("out/manifest.json").exists, "the manifest")
        change(files[changed])
        stderr = process.communicate(timeout=120)[1]
    assert process.returncode == status, stderr
    assert said in stderr
