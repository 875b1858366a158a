"""A small job with both tasks and a reject, and ways to watch it while it runs."""

import re
import time
from contextlib import suppress
from pathlib import Path

from support.checkpoints import random_tokens, write_checkpoint
from support.harness import command, llmbatch, part_paths, tool, write_jsonl


def mixed_records(count):
    shapes = [
        lambda n: {"prompt_token_ids": random_tokens(3 + n % 9, n), "max_tokens": 2 + n % 5},
        lambda n: {"input_ids": random_tokens(4 + n % 70, n), "id": n},
        lambda n: {"prompt": f"row {n}", "max_tokens": 3, "n": 2, "top_p": 0.9},
    ]
    return [{"unusable": n} if n % 50 == 7 else shapes[n % 3](n) for n in range(count)]


class SmallJob:
    """Its model, its input, and in `expected` the output of one undisturbed run."""

    def __init__(self, folder, records=24, part_rows=3):
        folder = Path(folder)
        self.model = write_checkpoint(folder / "model", "qwen3")
        self.input = write_jsonl(folder / "rows.jsonl", mixed_records(records))
        self.part_count = -(-records // part_rows)
        self.settings = ["--model", self.model, "--logprobs", 4, "--max-reject-fraction", 0.5]
        self.arguments = [*self.settings, "--part-rows", part_rows, self.input]
        self.expected = folder / "expected"
        llmbatch(*self.arguments, "--device", "cpu", "-o", self.expected)


def on_mock_gpus(*arguments, **launch):
    """A command line for the build of llmbatch whose GPUs are stand-ins."""
    return command(*arguments, program=tool("mock_gpus"), **launch)


def gpus(count, fault=None):
    """The environment for on_mock_gpus()."""
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}
    return visible | ({"MOCK_FAULT": fault} if fault else {})


def mock_events(stderr, kind):
    """The (host, GPU) of each 'opened' or 'loading' that the stand-ins logged."""
    return sorted(
        (host, int(gpu)) for host, gpu in re.findall(rf"mock: {kind} (\S+) (\d+)", stderr)
    )


def errors(stderr):
    return [line for line in stderr.splitlines() if line.startswith("llmbatch: error:")]


def only_error(stderr):
    assert len(errors(stderr)) == 1, stderr
    return errors(stderr)[0]


def wait_until(condition, what, seconds=120, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause)
    return result


def wait_for_parts(folder, count=1):
    wait_until(lambda: len(part_paths(folder)) >= count, f"{count} parts in {folder}")


def rank_processes(launcher):
    """The process id of each live rank that `launcher`, an mpirun, started."""
    ranks = {}
    with suppress(OSError):  # mpirun has ended
        for task in Path(f"/proc/{launcher.pid}/task").iterdir():
            for pid in (task / "children").read_text().split():
                with suppress(OSError):  # the rank has
                    variables = Path(f"/proc/{pid}/environ").read_bytes()
                    ranks |= {
                        int(n): int(pid) for n in re.findall(rb"\bPMIX_RANK=(\d+)", variables)
                    }
    return ranks


def stray_files(folder):
    known = {"manifest.json", "_SUCCESS", *(path.name for path in part_paths(folder))}
    return sorted(path.name for path in Path(folder).iterdir() if path.name not in known)


def traced_calls(log, *names):
    """The lines of an strace log that begin one of these calls."""
    return re.findall(rf"^(?:\d+ +)?(?:{'|'.join(names)})\(.*", Path(log).read_text(), re.MULTILINE)


def trace_processes(log):
    """A wrapper that logs, for each process that it is put around, what assert_no_fork() reads."""
    return [
        "strace",
        "-ff",
        "-qq",
        "-e",
        "trace=fork,vfork,clone,clone3,execve,execveat",
        "-o",
        log,
    ]


def assert_no_fork(log, ranks):
    logs = list(Path(log).parent.glob(f"{Path(log).name}.*"))
    assert sum(len(traced_calls(path, "execve", "execveat")) for path in logs) == ranks
    created = [line for path in logs for line in traced_calls(path, "clone3?", "v?fork")]
    assert created
    assert all("CLONE_THREAD" in line for line in created), created
