"""Changed bytes never pass for data, in a new folder or in the one that format-1 keeps."""

import json
import random
import shutil
from pathlib import Path

import h5py
import pytest

from llmbatch import DataError, Dataset
from support.exports import package
from support.harness import TEACHER, llmbatch, part_paths, write_jsonl

STORED = Path(__file__).parent / "format-1"
JOB = "--logprobs 8 --mass 0.999 --draws 4 --kd-temperatures 2 --max-tokens 16 --device cpu"
JOB = ["--model", TEACHER, *JOB.split(), "--max-reject-fraction", 1, "-o", "out", "rows.jsonl"]
PART, MANIFEST, SUCCESS = (Path("out", n) for n in ("part-000000.h5", "manifest.json", "_SUCCESS"))


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    new = tmp_path_factory.mktemp("new")
    shutil.copy(STORED / "rows.jsonl", new)
    llmbatch(*JOB, "--part-rows", 3, cwd=new)
    return {"new": new, "0.1.0": STORED}


@pytest.fixture(params=["new", "0.1.0"])
def origin(request, origins, tmp_path):
    shutil.copytree(origins[request.param], tmp_path, dirs_exist_ok=True)
    return request.param


def everything():
    """All that the reader gives, or the message of its DataError."""
    try:
        rows = Dataset("out")
        values = [
            {k: v.tobytes() if hasattr(v, "dtype") else v for k, v in r.items()} for r in rows
        ]
        return values, list(rows.details()), list(rows.rejects()), rows.kd_temperatures
    except DataError as error:
        return str(error)


def chunk_bytes():
    """For each dataset of the part, the offsets of its one chunk."""
    with h5py.File(PART) as part:
        chunks = {d.name: d.id.get_chunk_info(0) for g in part.values() for d in g.values()}
    return {name: range(c.byte_offset, c.byte_offset + c.size) for name, c in chunks.items()}


def flip(sound, offset, bit):
    PART.write_bytes(sound[:offset] + bytes([sound[offset] ^ 1 << bit]) + sound[offset + 1 :])


def test_a_flipped_bit_names_the_part_or_changes_nothing(origin):
    expected, sound, chance = everything(), PART.read_bytes(), random.Random(0)
    places = chunk_bytes()
    places["metadata"] = sorted(set(range(len(sound))).difference(*places.values()))
    noticed = []
    for name, offsets in places.items():
        # The head of a frame has its size and flags, and its end the checksum.
        chosen = [offsets[-1], chance.choice(offsets)]
        if name == "metadata" or name.endswith("json"):
            chosen += [*offsets[4:7], *chance.choices(offsets, k=15)]
        for offset in chosen:
            flip(sound, offset, chance.randrange(8))
            found = everything()
            assert found == expected or str(PART) in found, (name, offset)
            noticed.append(found != expected)
    assert sum(noticed) > len(noticed) * 0.8  # zstd leaves a few bits unused


@pytest.mark.parametrize("name", ["/rows/json", "/targets/top_logprobs"])
def test_nothing_is_made_from_a_damaged_part(origin, name):
    flip(PART.read_bytes(), chunk_bytes()[name][-1], 0)  # so that all but the checksum is right
    commands = {"report": 1, "export --format=parquet": 2 if name == "/rows/json" else 1}
    for command, status in commands.items():
        said = package(*command.split(), "out", "-o", "made", status=status)
        assert f"{PART}: {name[1:]}, chunk 0 is damaged" in said
        assert not Path("made").exists()


def test_a_part_that_was_repacked_still_reads(origin):
    expected = everything()
    with h5py.File(PART, "r+") as part:
        for name, options in ("rows/json", {}), ("targets/top_ids", {"compression": "gzip"}):
            part.create_dataset(name, data=part.pop(name)[:], **options)
    assert everything() == expected


def edit(path, changes):
    """A key such as "parts.1.line" leads to a member, for a value or a function to replace."""
    content = json.loads(path.read_text())
    for route, change in changes.items():
        *steps, last = (int(step) if step.isdigit() else step for step in route.split("."))
        owner = content
        for step in steps:
            owner = owner[step]
        owner[last] = change(owner[last]) if callable(change) else change
    path.write_text(json.dumps(content, indent=2))


def assert_refused_by_all(message):
    parts = {path: path.read_bytes() for path in part_paths("out")}
    assert f"{MANIFEST} is damaged" in everything()
    assert message in everything()
    for command in ["verify", "out"], ["status", "out"], JOB:
        said = llmbatch(*command, status=2).stderr
        assert f"{MANIFEST}: the manifest is damaged" in said
        assert message in said
    assert "is this job's own" in llmbatch(*JOB, "--overwrite", status=2).stderr
    assert {path: path.read_bytes() for path in part_paths("out")} == parts


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings.seed": 1}, "not those that its job_id stands for"),
        ({"inputs.0.hash": "0" * 16}, "not those that its job_id stands for"),
        ({"tokenizer.vocabulary": "0" * 16}, "not those that its job_id stands for"),
        ({"job_id": "0" * 32}, "not those that its job_id stands for"),
        ({"mass": 0.5}, '"mass" is not what its settings say'),
        ({"parts": lambda parts: parts[:1]}, "its parts have 3 records, and its inputs 5"),
        ({"parts.1.offset": 0}, "part 1 does not start where its first record lies"),
    ],
)
def test_a_changed_manifest_is_refused(origin, changes, message):
    edit(MANIFEST, changes)
    assert_refused_by_all(message)


def test_a_job_with_the_changed_seed_does_not_resume(origin):
    edit(MANIFEST, {"settings.seed": 1})
    Path("out/part-000001.h5").unlink()
    assert "the manifest is damaged" in llmbatch(*JOB, "--seed=1", status=2).stderr
    assert part_paths("out") == [PART]
    llmbatch(*JOB, "--seed=1", "--overwrite")
    assert Dataset("out").manifests[0]["settings"]["seed"] == 1


MOVED_EDGE = {"parts.0.record_end": 2, "parts.1.record_start": 2}


@pytest.mark.parametrize("origin", ["new"], indirect=True)
@pytest.mark.parametrize("changes", [MOVED_EDGE, {"date": "2001-02-03T23:59:59Z"}])
def test_the_checksum_covers_the_rest(origin, changes):
    edit(MANIFEST, changes)
    assert_refused_by_all("not what its checksum stands for")


@pytest.mark.parametrize("origin", ["0.1.0"], indirect=True)
@pytest.mark.parametrize("changes", [MOVED_EDGE, {"vocab_size": 959}])
def test_without_a_checksum_the_parts_contradict_the_manifest(origin, changes):
    edit(MANIFEST, changes)
    SUCCESS.unlink()
    with pytest.raises(DataError, match=f"{PART} has .* and manifest.json says"):
        Dataset("out", allow_unfinished=True)
    for command in "verify", "status":
        assert str(PART) in llmbatch(command, "out", status=1).stderr
    Path("out/part-000001.h5").unlink()
    for flags in [], ["--overwrite"]:
        assert llmbatch(*JOB, *flags, status=None).returncode in (1, 2)
        assert part_paths("out") == [PART]
        assert PART.read_bytes() == (STORED / PART).read_bytes()


@pytest.mark.parametrize("origin", ["0.1.0"], indirect=True)
def test_verify_finds_a_changed_line(origin):
    edit(MANIFEST, {"parts.1.line": 5})
    assert "from line 4, and the manifest says 5" in llmbatch("verify", "out", status=1).stderr


def test_a_manifest_may_be_saved_in_another_way(origin):
    expected = everything()
    MANIFEST.write_text(json.dumps(json.loads(MANIFEST.read_text()), sort_keys=True), "utf-8-sig")
    assert everything() == expected
    llmbatch("verify", "out", "--max-reject-fraction", 1)


def test_both_readers_hash_any_setting_alike():
    chance = random.Random(0)
    reals = [0.1, -0.0, 3.0, 1e15, 1e17, 1e22, 1e-4, 1e-5, 5e-324, 1.7976931348623157e308]
    reals += [chance.random() * 10.0 ** chance.randrange(-20, 15) for _ in range(200)]
    text = "".join(map(chr, range(1, 0xA1))) + "\u2028\ufffd\U0001f600"
    variables = {
        text: text,
        "\uffff": [],
        "\U00010000": {},
        "a": reals,
        "B": [-(2**63), None, True],
    }
    rows = write_jsonl("in.jsonl", [{"text": "A cat."}])
    settings = ["--chat-template-kwargs", json.dumps(variables), "--stop", text, "--top-p", 0.95]
    llmbatch("--model", TEACHER, "--device=cpu", *settings, "-o", "out", rows)
    assert Dataset("out").manifests[0]["settings"]["chat-template-kwargs"] == variables
    llmbatch("verify", "out")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parts.1.rows": 0}, "_SUCCESS is damaged: its parts have 3 rows, not 5"),
        ({"parts.1.rows": -1, "rows": 2}, '_SUCCESS is damaged: a part\'s "rows" is no count'),
        ({"parts.1.rows": 0, "rows": 3}, "part-000001.h5 has 2 rows, and _SUCCESS says 0"),
        ({"parts.1.rows": 1, "rows": 4}, "part-000001.h5 has 2 rows, and _SUCCESS says 1"),
        ({"parts.0.rejects": 0, "rejects": 0}, "has 1 rejects, and _SUCCESS says 0"),
        ({"parts": lambda parts: parts[::-1]}, "do not have the records that manifest.json gives"),
    ],
)
def test_changed_counts_are_noticed_and_written_anew(origin, changes, message):
    expected = SUCCESS.read_text()
    edit(SUCCESS, changes)
    assert message in everything()
    for command in "verify", "status":
        assert "_SUCCESS does not agree" in llmbatch(command, "out", status=1).stderr
    llmbatch(*JOB)
    assert SUCCESS.read_text() == expected
