"""Runs the recipe of docs/growing.md as it stands there."""

import shlex
import sys
from pathlib import Path

from support.documents import code_blocks
from support.harness import PROGRAM, ROOT, TEACHER, run, write_jsonl

PAGE = ROOT / "docs/growing.md"
# The bundled teacher gets the first right at once, the last never, and some between now and then.
PROMPTS = [
    ("What is the capital of France?", "Paris"),
    *(("Tell me a story.", word) for word in ("Ada", "Ben", "red", "garden", "key", "shy")),
    ("What does a duck say?", "Paris"),
]


def recipe(student="STUDENT"):
    """Writes the recipe's files in the working folder, and returns its command lines."""
    records = [{"id": n, "prompt": p, "expected": e} for n, (p, e) in enumerate(PROMPTS)]
    write_jsonl("prompts.jsonl", records)
    Path("grade.py").write_text(code_blocks(PAGE, "python")[0])
    words = {"llmbatch": PROGRAM, "python": sys.executable, "TEACHER": TEACHER, "STUDENT": student}
    words["jobs/train_student.py"] = ROOT / "jobs/train_student.py"
    lines = code_blocks(PAGE, "sh")[0].splitlines()
    return [[words.get(word, word) for word in shlex.split(line)] for line in lines]


def run_step(words):
    return run(words, env={"LLMBATCH_DEVICE": "cpu", "PYTHONPATH": ROOT / "src/python"})
