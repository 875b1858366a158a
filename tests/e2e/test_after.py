"""--after: the old and the new folder together are what one job would have made."""

import json
import shutil
from pathlib import Path

import pytest

from llmbatch import Dataset
from llmbatch._manifest import derive_checksum
from support.checkpoints import random_tokens, write_checkpoint
from support.faults import faulty_runs
from support.harness import (
    TEACHER,
    assert_same_rows,
    llmbatch,
    part_paths,
    read_rejects,
    read_rows,
    write_jsonl,
)
from support.part_editing import edited_part
from support.rejection_sampling import recipe, run_step
from support.small_jobs import only_error, stray_files

FLAGS = ["--model", TEACHER, "--device=cpu", "--logprobs=4", "--part-rows=2", "--max-tokens=6"]
WILD = ["--temperature", 5, "--ignore-eos"]
P, Q, R = ({"prompt_token_ids": random_tokens(5, seed)} for seed in range(3))


def job(name, records, *flags, **options):
    path = write_jsonl(f"{name}.jsonl", records)
    result = llmbatch(*FLAGS, path, "-o", name, *flags, **options)
    if result.returncode == 0:
        llmbatch("verify", name, "--max-reject-fraction=1")
        assert not stray_files(name)
    return result.stderr


def keys(folder):
    return [(row.record, row.sample) for row in read_rows(folder)]


def joined(*folders):
    """The rows that Dataset takes, as h5py reads them."""
    rows = Dataset(folders)
    stored = {
        (manifest["job_id"], row.record, row.sample): row
        for folder, manifest in zip(folders, rows.manifests, strict=True)
        for row in read_rows(folder)
    }
    taken = [stored[row["job_id"], row["record"], row["sample"]] for row in rows.details()]
    assert [row["input_ids"].tolist() for row in rows] == [row.tokens.tolist() for row in taken]
    return sorted(taken, key=lambda row: (row.record, row.sample))


def answers(*folders):
    return [tuple(row.tokens) for folder in folders for row in read_rows(folder)]


def test_a_dataset_grows_in_every_way_into_that_of_one_job():
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    records = [{"messages": chat}, P, {"text": "A cat sat."}, {"nothing": 1}, P, Q]
    records += [{"text": "A cat sat."}, R | {"n": 1, "max_tokens": 2}, P, {"messages": chat}]
    flags = ["--max-reject-fraction=0.5", "--draws=2"]
    job("trial", records, *flags, "--limit=5")
    job("rest", records[:8], *flags, "--after=trial")
    assert keys("rest") == [(5, 0), (6, 0), (7, 0)]
    job("longer", records[:8], *flags, "--after=rest", "--max-tokens=7")
    last = [*flags, "-n3", "--max-tokens=40"]
    plan = llmbatch("plan", "--json", *FLAGS, *last, write_jsonl("in", records), "--after=longer")
    log = job("more", records, *last, "--after=longer", "--after=trial", ranks=2)
    job("whole", records, *last)

    folders = ["trial", "rest", "longer", "more"]
    assert_same_rows(joined(*folders), read_rows("whole"))
    assert {row.json["finish"] for row in read_rows("whole")} == {"length", "scored", "stop"}
    assert [reject["record"] for reject in read_rejects("more")] == [3]
    assert "not made as" not in log

    made, plan = len(keys("more")), json.loads(plan.stdout)
    cut = [row for row in joined("trial", "rest") if row.json["finish"] == "length"]
    assert keys("longer") == [(row.record, 0) for row in cut if row.record != 7] != []
    replacing = len(joined(*folders[:3])) + made - len(keys("whole"))
    assert (plan["rows"], plan["replacing_rows"]) == (made, replacing)
    assert plan["old_rows"] == len(keys("whole")) - made
    assert f"{made} are to be made, {replacing} of them in place of rows that were cut" in log
    status = json.loads(llmbatch("status", "--json", "more").stdout)
    assert (status["rows"], status["skipped_records"], status["complete"]) == (made, 3, True)
    assert {Path(folder["path"]).name for folder in status["after"]} == set(folders[:3])
    assert "has all its rows in" in llmbatch("show", "more", "--record=2").stdout


def test_a_subset_in_another_order_gets_the_next_draws_of_its_prompts():
    job("old", [P, Q, R], *WILD, "-n2")
    job("new", [R, Q], *WILD, "-n4", "--after=old")
    job("whole", [P, Q, R], *WILD, "-n4")
    assert keys("new") == [(0, 2), (0, 3), (1, 2), (1, 3)]
    whole = {(row.record, row.sample): row for row in read_rows("whole")}
    expected = [whole[origin, sample] for origin in (2, 1) for sample in (2, 3)]
    assert answers("new") == [tuple(row.tokens) for row in expected]
    job("last", [P, Q, R], *WILD, "-n4", "--after=new")
    assert keys("last") == [(0, 2), (0, 3)]


def test_no_duplicate_of_a_prompt_repeats_a_draw():
    job("a", [Q, P, P], *WILD)
    job("b", [P, P, P, P], *WILD, "-n2", "--after=a")
    assert keys("b") == [(0, 0), (0, 1), (1, 1), (2, 1), (3, 0), (3, 1)]
    job("c", [R, Q, Q, R, R, P, P], *WILD, "-n3", "--after=b")
    assert [key for key in keys("c") if key[0] in (1, 5, 6)] == [(1, 1), (1, 2), (5, 2), (6, 2)]
    drawn = answers("a", "b", "c")
    assert len(set(drawn)) == len(drawn)


def test_scored_rows_go_by_their_tokens_and_targets():
    ids = random_tokens(20, 1)
    pair = {"prompt": "One,", "chosen": " two", "rejected": " six"}
    flags = ["--preference", "--split-long", "--truncate", "--max-model-len=8"]
    long_prompt = {"prompt_token_ids": ids}
    job("old", [{"input_ids": ids[:15]}, pair, {"input_ids": ids[:4]}, long_prompt], *flags)
    relabelled = {"input_ids": ids[:4], "labels": [-100, -100, *ids[2:4]]}
    records = [pair | {"rejected": " ten"}, {"input_ids": ids}, relabelled, long_prompt]
    job("new", [*records, {"prompt_token_ids": ids[:4]}], *flags, "--after=old")
    assert keys("new") == [(0, 1), (1, 2), (2, 0), (4, 0)]
    listed = llmbatch("tokenize", *FLAGS, *flags, "new.jsonl", "--after=old").stdout.splitlines()
    assert [(row["record"], row.get("sample", 0)) for row in map(json.loads, listed)] == keys("new")


def test_with_nothing_to_make_the_folder_is_complete_and_empty():
    job("old", [P, Q, R])
    log = job("new", [R, P, Q], "--after=old", "--after=./old/")
    assert "have 3 of the input's 3 rows" in log
    assert len(Dataset("new")) == 0
    assert len(Dataset(["new", "old"])) == 3
    for report in ([], ["--json"]):
        plan = llmbatch("plan", *FLAGS, "new.jsonl", "--after=old", *report).stdout
        assert "nan" not in plan.lower()
    assert json.loads(plan)["rows"] == 0


def test_shards_share_one_matching_and_resume():
    records = [{"prompt_token_ids": random_tokens(4, seed)} for seed in range(9)]
    job("old", records[:4])
    job("alone", records, "-n2", "--after=old")
    new = [*FLAGS, "alone.jsonl", "-n2", "-o", "new"]
    assert "matching the input" in llmbatch("prepare", *new, "--after=old", "--array=0-1").stderr
    Path("old").rename("moved")
    assert "matching" not in llmbatch(*new, "--after=moved", "--shard=1/2").stderr

    (listed,) = Path("new").glob(".llmbatch-00000003*")
    whole = listed.read_bytes()
    for damaged, status in [(whole[:-1], 2), (b"x" + whole[1:], 2), (whole[:-1] + b"x", 1)]:
        listed.write_bytes(damaged)
        log = llmbatch(*new, "--after=moved", "--shard=0/2", status=status).stderr
        assert f"{listed.name} is damaged: remove it" in only_error(log)
    listed.unlink()
    llmbatch(*new, "--after=moved", "--shard=0/2")
    assert_same_rows(read_rows("new"), read_rows("alone"))
    assert not stray_files("new")

    assert "--after is off and was [" in only_error(llmbatch(*new, status=2).stderr)
    log = job("next", records, "--after=new", status=2)
    assert "name it with another --after" in only_error(log)
    job("next", records, "--after=new", "--after=moved")
    assert not keys("next")


def test_it_follows_a_folder_of_the_first_release():
    shutil.copytree(Path(__file__).parent / "format-1", ".", dirs_exist_ok=True)
    flags = ["--model", TEACHER, "--device=cpu", "--max-reject-fraction=0.2", "rows.jsonl", "-n2"]
    log = llmbatch(*flags, "--max-tokens=16", "--after=out", "-o", "new").stderr
    assert keys("new") == [(4, 1)]
    assert "--logprobs is 64 and was 8" in log


def test_templates_keep_the_old_folders_date():
    template = "{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    Path("dated.jinja").write_text(template)
    flags = ["--chat", "--chat-template=dated.jinja"]
    llmbatch("prepare", *FLAGS, *flags, write_jsonl("old.jsonl", [{"prompt": "Hi"}]), "-o", "old")
    manifest = json.loads(Path("old/manifest.json").read_text()) | {"date": "2020-02-03T04:05:06Z"}
    manifest["checksum"] = derive_checksum(manifest)
    Path("old/manifest.json").write_text(json.dumps(manifest))
    llmbatch(*FLAGS, *flags, "old.jsonl", "-o", "old")
    job("new", [{"prompt": "Hi"}, {"prompt": "Ho"}], *flags, "--after=old")
    assert keys("new") == [(1, 0)]
    shown = llmbatch("tokenize", "--text", *FLAGS, *flags, "new.jsonl", "--after=old").stdout
    assert shown.startswith("1\t03 Feb 2020Ho")
    assert "none of the input's rows" in job("raw", [{"prompt": "Hi"}], "--after=old")


def test_folders_that_cannot_be_followed_are_refused():
    job("old", [P, Q, R])
    other = shutil.copytree(TEACHER, "other")
    (weights,) = Path(other).glob("*.safetensors")
    content = weights.read_bytes()
    weights.write_bytes(content[: len(content) // 2] + bytes(len(content) - len(content) // 2))
    for flags, cause in [
        (["--model", other], "was made by another teacher"),
        (["--model", write_checkpoint(Path("qwen"), "qwen3")], "config.json differs"),
        (["--load-format=dummy"], "dummy weights"),
        (["-o", "./old/", "--overwrite"], "is also this job's output"),
        (["--after=nowhere"], "nowhere is not an output folder"),
    ]:
        assert cause in only_error(job("new", [P], "--after=old", *flags, status=2))
    assert not Path("new").exists()
    last = part_paths("old")[-1]
    last.write_bytes(last.read_bytes()[:-9])
    assert last.name in only_error(job("new", [P], "--after=old", status=2))
    last.unlink()
    assert "old is unfinished" in only_error(job("new", [P], "--after=old", status=2))


@pytest.mark.parametrize("reading", [True, False])
def test_a_failed_call_never_passes_for_a_lacking_row(reading):
    job("old", [P], "--max-tokens=1")
    job("new", [P, Q], "--max-tokens=1", "--after=old")
    flags = [*FLAGS, "new.jsonl", "--max-tokens=1", "--after=old", "--threads=1"]

    def prepare(folder):
        return ["prepare", *flags, "-o", folder], "old" if reading else folder

    faults = list(faulty_runs(prepare, reading=reading))
    failed = [fault for fault in faults if fault.result.returncode != 0]
    assert any(("part-" if reading else "-00000003") in fault.result.stderr for fault in failed)
    for fault in faults[-3:]:
        llmbatch(*flags, "-o", fault.folder)
        assert_same_rows(read_rows(fault.folder), read_rows("new"))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("rows/record", [1, 0], "records without a row or a reject"),
        ("rows/sample", [1, 1], "has sample 1 twice"),
        ("rows/replaces", [[1, 0], [-1, -1]], "cannot replace record 0 of folder 1"),
    ],
)
def test_verify_finds_faults_in_such_a_folder(name, value, cause):
    job("old", [P, Q | {"n": 3}])
    job("new", [P, Q], "-n3", "--after=old")
    with edited_part(part_paths("new")[0]) as part:
        part[name][:] = value
    assert cause in llmbatch("verify", "new", status=1).stderr


def test_the_recipe_for_rejection_sampling():
    """tests/reference runs it with its last line, which needs PyTorch."""
    *steps, training = recipe()
    for words in steps:
        run_step(words)
    rows = Dataset(training[training.index("--data") + 1 : training.index("--keep")])
    kept = list(rows.keep(training[training.index("--keep") + 1]).details())
    assert all(row["extra"]["expected"] in row["text"] for row in kept)
    first, later = (
        {row["id"] for row in kept if (row["sample"] < 2) == is_first} for is_first in (True, False)
    )
    assert first
    assert later
    assert not first & later
    for record in range(8):
        samples = [row["sample"] for row in rows.details() if row["id"] == record]
        assert samples == list(range(2 if record in first else 8))
