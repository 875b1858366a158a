"""Whichever open, stat, read or listing fails, no command takes the failure for an answer."""

import errno
import json
import os
import re
import shutil
from itertools import count
from pathlib import Path

import pytest

from llmbatch import DataError, Dataset
from made_up_output import job_id_of, write_output
from support.faults import faulty_runs
from support.harness import TEACHER, llmbatch, part_paths, write_jsonl

CAUSE = os.strerror(errno.ESTALE)
# What a command says when it has drawn a conclusion.
VERDICTS = r"--overwrite|remove|another (job|program)|damaged|faulty part;|not an output|is missing"
OPTIONS = ["--device", "cpu", "--max-tokens", 1, "--part-rows", 1, "--threads", 1]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A finished folder of two parts, and its job less the -o."""
    root = tmp_path_factory.mktemp("clean")
    rows = write_jsonl(root / "in.jsonl", [{"prompt": "Once"}, {"text": "A cat sat."}])
    job = ["--model", TEACHER, *OPTIONS, rows]
    llmbatch(*job, "-o", root / "out")
    return root / "out", job


def contents(folder):
    return {path.name: path.read_bytes() for path in part_paths(folder)}


def assert_names_the_cause(fault):
    said = fault.result.stderr
    assert fault.result.returncode in (1, 2), said
    assert re.search(f"error: .*{CAUSE}", said), said
    assert not re.search(VERDICTS, said.replace(str(fault.folder.parent), "")), said


def assert_finishes_or_names_the_cause(fault, expected):
    if fault.result.returncode == 0:
        assert contents(fault.folder) == contents(expected), fault
        assert (fault.folder / "_SUCCESS").read_text() == (expected / "_SUCCESS").read_text()
    else:
        assert_names_the_cause(fault)


def test_a_new_job(clean):
    expected, job = clean
    calls = set()
    for fault in faulty_runs(lambda folder: ([*job, "-o", folder], folder), reading=True):
        calls.add(fault.call)
        assert_finishes_or_names_the_cause(fault, expected)
        assert contents(fault.folder).items() <= contents(expected).items()
    assert calls == {"open", "stat", "read", "list"}


@pytest.mark.parametrize(
    ("lacking", "flags"), [(1, []), (1, ["--overwrite"]), (0, ["--overwrite"])]
)
def test_a_resumed_job_keeps_its_parts(clean, lacking, flags):
    expected, job = clean
    marked = 10**18  # a part that was made again would have another time

    def prepare(folder):
        shutil.copytree(expected, folder)
        os.utime(folder / "part-000000.h5", ns=(marked, marked))
        if lacking:
            (folder / "part-000001.h5").unlink()
        return [*job, "-o", folder, *flags], folder

    failed = set()
    for fault in faulty_runs(prepare, reading=True):
        failed.add((fault.call, fault.path.name))
        assert_finishes_or_names_the_cause(fault, expected)
        assert (fault.folder / "part-000000.h5").stat().st_mtime_ns == marked, fault
        assert lacking or (fault.folder / "_SUCCESS").exists()
    assert failed >= {(call, "manifest.json") for call in ("stat", "open", "read")}


def test_overwriting_never_mixes_two_jobs(clean):
    old, job = clean
    other = [*job, "--logprobs", 2, "--overwrite"]
    llmbatch(*other, "-o", "expected")

    def prepare(folder):
        return [*other, "-o", shutil.copytree(old, folder)], folder

    owners = set()
    for fault in faulty_runs(prepare, reading=True):
        assert_finishes_or_names_the_cause(fault, Path("expected"))
        manifest = fault.folder / "manifest.json"
        owner = json.loads(manifest.read_text())["logprobs"] if manifest.exists() else None
        allowed = {64: contents(old), 2: contents("expected"), None: {}}[owner]
        assert contents(fault.folder).items() <= allowed.items(), fault
        owners.add(owner)
    assert owners == {64, 2, None}


@pytest.mark.parametrize("command", ["status", "status --rejects", "verify", "show"])
def test_commands_that_read_a_folder(clean, command):
    folder, _ = clean
    arguments = [*command.split(), folder]
    faults = list(faulty_runs(lambda _: (arguments, folder), reading=True))
    for fault in faults:
        assert_names_the_cause(fault)
        assert fault.result.returncode == 1
    assert {fault.call for fault in faults} == {"open", "stat", "read", "list"}


def test_status_takes_no_job_for_gone_whose_file_it_cannot_read(clean):
    folder = Path(shutil.copytree(clean[0], "out"))
    for name in "_SUCCESS", "part-000001.h5":
        (folder / name).unlink()
    (folder / f".llmbatch-00000001{job_id_of(folder)[:8]}{'0' * 16}.tmp").write_text("{}")
    faults = list(faulty_runs(lambda _: (["status", folder], folder), reading=True))
    for fault in faults:
        assert_names_the_cause(fault)
    assert any(fault.path.suffix == ".tmp" for fault in faults)


@pytest.mark.parametrize("command", ["job", "plan", "tokenize"])
def test_the_model_the_inputs_and_the_job_file(command, monkeypatch):
    """The model lies in a hub cache, whose files are links, and lacks most optional files."""
    repository = Path("given/hub/models--a--teacher").resolve()
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    (snapshot := repository / "snapshots/abc").mkdir(parents=True)
    for path in shutil.copytree(TEACHER, repository / "blobs").iterdir():
        (snapshot / path.name).symlink_to(path)
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    write_jsonl("given/in.jsonl", [{"messages": [{"role": "user", "content": "Hi"}]}])
    Path("given/list").write_text("given/in.jsonl\n")
    Path("given/job.json").write_text('{"model": "a/teacher"}')
    given = ["--config", "given/job.json", "@given/list"]

    def prepare(folder):
        return [*([*OPTIONS, "-o", folder] if command == "job" else [command]), *given], "given"

    names = set()
    for fault in faulty_runs(prepare, reading=True):
        names.add(fault.path.name)
        # An input whose stamp is unknown is hashed, which is slower and no less sure.
        if (fault.call, fault.path.name, fault.result.returncode) != ("stat", "in.jsonl", 0):
            assert_names_the_cause(fault)
    optional = {"generation_config.json", "chat_template.jinja", "special_tokens_map.json"}
    assert names >= optional | {"main", "list", "job.json", "in.jsonl"}


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja"])
def test_a_link_that_leads_nowhere_is_not_an_absent_file(name):
    shutil.copytree(TEACHER, "model")
    Path("model", name).unlink()
    Path("model", name).symlink_to("../blobs/lost")
    rows = write_jsonl("in.jsonl", [{"prompt": "Once"}])
    said = llmbatch("--model", "model", *OPTIONS, rows, status=2).stderr
    assert f"cannot follow the link model/{name}" in said


class FailingFile:
    def __init__(self, file, tick):
        self._file, self._tick = file, tick

    def __getattr__(self, name):
        if name.startswith("read"):
            return lambda *arguments: self._tick() or getattr(self._file, name)(*arguments)
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()


@pytest.mark.parametrize("finished", [True, False])
def test_the_python_reader(finished, monkeypatch):
    write_output("out", edges=(0, 4))
    if not finished:
        Path("out/_SUCCESS").unlink()
    folder = Path("out").resolve()
    calls_left, failed = 0, set()

    def tick(call):
        nonlocal calls_left
        if (calls_left := calls_left - 1) == 0:
            failed.add(call)
            raise OSError(errno.ESTALE, CAUSE)

    def failing(call, real):
        return lambda path, *more, **options: tick(call) or real(path, *more, **options)

    real_open = failing("open", Path.open)
    monkeypatch.setattr(
        Path, "open", lambda *a, **k: FailingFile(real_open(*a, **k), lambda: tick("read"))
    )
    for call in "lstat", "iterdir":
        monkeypatch.setattr(Path, call, failing(call, getattr(Path, call)))
    for number in count(1):
        calls_left = number
        try:
            rows = Dataset(folder, allow_unfinished=True)
            found = len([*rows, *rows.details(), *rows.rejects()])
        except DataError as error:
            found = str(error)
        if calls_left > 0:
            break
        assert re.fullmatch(f"cannot (examine|list|read) {folder}.*: {CAUSE}", str(found))
    assert (found, failed) == (9, {"lstat", "iterdir", "open", "read"})
