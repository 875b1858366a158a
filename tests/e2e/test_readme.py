"""The README's commands, with the bundled teacher for DIR. tests/slurm runs srun itself."""

import re
import shlex
import shutil
from pathlib import Path

from documents import readme_commands
from harness import PROGRAM, ROOT, TEACHER, read_rows, run
from installation import first_on_path, make


def test_the_commands_work():
    Path("DIR").symlink_to(TEACHER)
    prompts = Path(shutil.copy(ROOT / "jobs/demo/prompts.jsonl", "."))
    env = first_on_path(PROGRAM.parent) | {"LLMBATCH_DEVICE": "cpu", "LLMBATCH_MAX_TOKENS": 16}
    for line in readme_commands():
        first, *arguments = shlex.split(line, comments=True)
        if first == "make":
            assert make("--dry-run", *arguments, build=Path("build").resolve()).stdout
        elif first == "pip":
            # tests/e2e/test_install.py installs it.
            assert (ROOT / arguments[-1].partition("[")[0] / "pyproject.toml").exists(), line
        else:
            run(["bash", "-ec", re.sub(r"^srun( -\S+)*", "", line)], env=env)
    assert len(read_rows("prompts.logprobs")) == len(prompts.read_text().splitlines())
