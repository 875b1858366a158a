"""Runs llmbatch as a user would, and reads what it wrote with h5py.

TEST_BUILD names the build folder (default: build), and TEST_PROGRAM a program outside it.
"""

import json
import os
import shlex
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("TEST_BUILD", "build")
PROGRAM = ROOT / os.environ.get("TEST_PROGRAM", BUILD / "llmbatch")
TEACHER = ROOT / "jobs/demo/teacher"
TIME_LIMIT = 180

try:
    import hdf5plugin  # noqa: F401
except ImportError:
    h5py.h5pl.prepend(bytes(BUILD / "plugin"))

# Shared memory and loopback only. Probing for networks and graphics cards is most of a start.
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_osc": "sm",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # Scanning the PCI bus would be a fifth of a small job.
    "HWLOC_COMPONENTS": "-opencl,-gl,-pci,-linuxio",
}
# For a sanitized build. Its findings get an exit code that no test expects.
SANITIZER_ENVIRONMENT = {
    "LSAN_OPTIONS": f"print_suppressions=0:suppressions='{ROOT}/tests/support/open-mpi.leaks'",
    "UBSAN_OPTIONS": "print_stacktrace=1:exitcode=99",
    "ASAN_OPTIONS": "exitcode=99",
}
# That check makes a small job several times as long. conftest.py sets this for some tests.
checks_leaks_under_mpirun = False
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "plm_rsh_agent", "false"]


def tool(name):
    """The program built from tests/support/tools/NAME.c."""
    return BUILD / "tests/support/tools" / name


def environment(extra=None):
    """This process's environment less the settings that would steer a job, plus `extra`."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("LLMBATCH_", "SLURM_"))}
    extra = {name: str(value) for name, value in (extra or {}).items()}
    return kept | MPI_ENVIRONMENT | SANITIZER_ENVIRONMENT | extra


def command(*arguments, ranks=None, wrapper=(), program=PROGRAM):
    """The command line: alone, or under mpirun with `ranks`. `wrapper` goes around each rank."""
    launcher = [*MPIRUN, "-n", ranks] if ranks else []
    return [str(word) for word in (*launcher, *wrapper, program, *arguments)]


@contextmanager
def started(words, *, env=None, **popen):
    """A running command line, with text pipes. It is ended on the way out if it still runs."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    words, env = [str(word) for word in words], environment(env)
    is_traced = "strace" in words  # the leak check is a tracer too
    if is_traced or ("mpirun" in words and not checks_leaks_under_mpirun):
        env["ASAN_OPTIONS"] += ":detect_leaks=0"
    elif "mpirun" in words:
        # Open MPI's threads leak in plug-ins that are unloaded by then; only a full stack shows it.
        env["ASAN_OPTIONS"] += ":fast_unwind_on_malloc=0"
    # One mpirun that ends removes the folder in which another, of a parallel test, is starting.
    session = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    if "mpirun" in words:
        env["OMPI_MCA_orte_tmpdir_base"] = session.name
    with session, subprocess.Popen(words, env=env, encoding="utf-8", **pipes | popen) as process:
        try:
            yield process
        finally:
            process.terminate()  # mpirun passes this on; SIGKILL would leave its ranks behind
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def run(words, *, status=0, timeout=TIME_LIMIT, **options):
    """Runs a command line to its end, and checks its exit code unless `status` is None."""
    with started(words, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as late:
            said = (late.stderr or b"").decode(errors="replace")
            raise AssertionError(f"{shlex.join(process.args)} ran out of time:\n{said}") from None
    if status not in (None, process.returncode):
        outcome = f"{shlex.join(process.args)} gave {process.returncode}, not {status}"
        raise AssertionError(f"{outcome}:\n{stdout[:4000]}{stderr}")
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def llmbatch(*arguments, ranks=None, wrapper=(), **options):
    """Runs llmbatch. `options` are those of run(): status, timeout, env, cwd."""
    return run(command(*arguments, ranks=ranks, wrapper=wrapper), **options)


def write_jsonl(path, records):
    path = Path(path)
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    path.write_text("".join(lines), encoding="utf-8")
    return path


@dataclass
class Row:
    record: int
    sample: int
    prompt_length: int
    json: dict
    tokens: np.ndarray
    targets: dict  # this row's slice of each dataset in targets/, by name


def part_paths(folder):
    return sorted(Path(folder).glob("part-*.h5"))


def _json_lines(dataset):
    return [json.loads(line) for line in dataset[:].tobytes().splitlines()]


def _part_rows(part):
    rows = {name: dataset[:] for name, dataset in part["rows"].items()}
    targets = {name: dataset[:] for name, dataset in part["targets"].items()}
    tokens = part["tokens/id"][:]
    for r, details in enumerate(_json_lines(part["rows/json"])):
        own_targets = slice(*rows["target_start"][r : r + 2])
        yield Row(
            record=int(rows["record"][r]),
            sample=int(rows["sample"][r]),
            prompt_length=int(rows["prompt_length"][r]),
            json=details,
            tokens=tokens[slice(*rows["token_start"][r : r + 2])],
            targets={name: values[own_targets] for name, values in targets.items()},
        )


def read_rows(folder):
    """The rows of an output folder, by record and then by sample."""
    rows = []
    for path in part_paths(folder):
        with h5py.File(path) as part:
            rows += _part_rows(part)
    return sorted(rows, key=lambda row: (row.record, row.sample))


def read_rejects(folder):
    rejects = []
    for path in part_paths(folder):
        with h5py.File(path) as part:
            rejects += _json_lines(part["rejects/json"])
    return sorted(rejects, key=lambda reject: reject["record"])


def _bits(values):
    return values.view(f"u{values.itemsize}")


def assert_same_rows(rows, others):
    """Fails unless there are rows, and their tokens and stored values are equal bit for bit."""
    assert rows
    assert [(r.record, r.sample) for r in rows] == [(r.record, r.sample) for r in others]
    for row, other in zip(rows, others, strict=True):
        where = f"record {row.record}, sample {row.sample}"
        np.testing.assert_array_equal(row.tokens, other.tokens, f"{where}: tokens")
        assert row.prompt_length == other.prompt_length, where
        assert row.json | {"file": None} == other.json | {"file": None}, where
        assert row.targets.keys() == other.targets.keys(), where
        for name, values in row.targets.items():
            np.testing.assert_array_equal(
                _bits(values), _bits(other.targets[name]), f"{where}: {name}", strict=True
            )


def assert_same_output(folder, other):
    assert_same_rows(read_rows(folder), read_rows(other))
    assert read_rejects(folder) == read_rejects(other)
