"""The README's commands, with the bundled teacher for DIR. tests/slurm runs srun itself."""

import re
import shlex
import shutil
import sys
from pathlib import Path

from support.documents import readme_commands
from support.harness import BUILD, ROOT, SANITIZER_ENVIRONMENT, TEACHER, read_rows, run
from support.installation import OUTSIDE_MAKE, first_on_path, make

PROMPTS = ROOT / "jobs/demo/prompts.jsonl"
# Telling Open MPI's leaks from ours is slow, and other tests do it for the same commands.
NO_LEAK_CHECK = {"ASAN_OPTIONS": SANITIZER_ENVIRONMENT["ASAN_OPTIONS"] + ":detect_leaks=0"}


def commands(is_wanted):
    lines = [line for line in readme_commands() if is_wanted(line.split()[0])]
    assert lines
    return lines


def assert_answers_each_prompt(folder):
    assert len(read_rows(folder)) == len(PROMPTS.read_text().splitlines())


def test_the_make_goals(tmp_path):
    """In a checkout of links, with no hub or GPU, and with the build that is under test."""
    for name in ("Makefile", "cuda", "include", "jobs", "src", "tests"):
        Path(name).symlink_to(ROOT / name)
    Path("build").symlink_to(BUILD)
    env = OUTSIDE_MAKE | NO_LEAK_CHECK | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    env |= {"MAKEFLAGS": "MAKE=true", "HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path / "empty"}
    for line in commands(lambda first: first == "make"):
        arguments = shlex.split(line, comments=True)[1:]
        if arguments == ["demo"]:
            assert "the small bundled teacher" in run(["bash", "-ec", line], env=env).stdout
        else:
            # `make test` would run this test again.
            assert make("--dry-run", *arguments, build=tmp_path / "unbuilt").stdout
    assert_answers_each_prompt("demo.logprobs")


def test_the_other_commands():
    Path("DIR").symlink_to(TEACHER)
    shutil.copy(PROMPTS, ".")
    env = first_on_path(BUILD) | NO_LEAK_CHECK
    env |= {"LLMBATCH_DEVICE": "cpu", "LLMBATCH_MAX_TOKENS": 16}
    for line in commands(lambda first: first != "make"):
        if line.startswith("pip "):
            # tests/e2e/test_install.py installs it.
            package = shlex.split(line, comments=True)[-1].partition("[")[0]
            assert (ROOT / package / "pyproject.toml").exists(), line
        else:
            run(["bash", "-ec", re.sub(r"^srun( -\S+)*", "", line)], env=env)
    assert_answers_each_prompt("prompts.logprobs")
