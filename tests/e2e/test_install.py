"""make install, dist and deb, and the Python package's wheel, each used away from the checkout."""

import os
import re
import shutil
import sys
from pathlib import Path

import h5py
import pytest

from support.documents import code_blocks
from support.harness import (
    BUILD,
    ROOT,
    TEACHER,
    assert_same_output,
    command,
    llmbatch,
    part_paths,
    read_rows,
    run,
)
from support.installation import first_on_path, make
from support.tables import MODULE

INSTALL_PAGE = ROOT / "docs/install.md"

pytestmark = pytest.mark.skipif(
    "-fsanitize" in (BUILD / "c-settings").read_text(), reason="nobody installs a sanitized build"
)
needs_git = pytest.mark.skipif(
    not ((ROOT / ".git").exists() and shutil.which("git")), reason="no git, or no git checkout"
)


@pytest.fixture(scope="module")
def version():
    return re.match(r"llmbatch (\S+),", llmbatch("--version").stdout)[1]


def files_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


def assert_runs_the_job(prefix, small_job):
    job = [*small_job.arguments, "--device=cpu", "-o", "out"]
    run(command(*job, program=prefix / "bin/llmbatch", ranks=2), env={"LD_LIBRARY_PATH": ""})
    assert_same_output("out", small_job.expected)


def tokenize_parquet(prefix, **options):
    rows = Path(__file__).with_name("tables") / "chats.parquet"
    words = command("tokenize", "--model", TEACHER, rows, program=prefix / "bin/llmbatch")
    return run(words, **options)


def assert_has_arrow_of_its_own(prefix):
    """The Python environment that the build took it from may be gone."""
    if MODULE.exists():
        loaded = tokenize_parquet(prefix, env={"LD_DEBUG": "libs"}).stderr
        started = re.findall(r"calling init: (.*(?:arrow|parquet)\.so.*)", loaded)
        assert len(started) == 3 and not any("/pyarrow/" in path for path in started)


def assert_h5dump_reads(part, plugins):
    dump = ["h5dump", "-d", "tokens/id", "-b", "LE", "-o", "ids", part]
    run(dump, env={"HDF5_PLUGIN_PATH": plugins})
    with h5py.File(part) as file:
        assert Path("ids").read_bytes() == file["tokens/id"][:].tobytes() != b""


def test_install_and_uninstall(small_job, tmp_path):
    where = [f"DESTDIR={tmp_path}/it's staged", "PREFIX=/opt/my tools"]
    prefix = tmp_path / "it's staged/opt/my tools"
    make("install", *where, umask=0o077)
    assert files_in(prefix) >= {
        "share/man/man1/llmbatch.1",
        "share/bash-completion/completions/llmbatch",
        "share/doc/llmbatch/docs/usage.md",
        "share/llmbatch/slurm/job.sbatch",
    }
    assert all(path.stat().st_mode & 0o004 for path in prefix.rglob("*"))
    assert os.access(prefix / "share/llmbatch/slurm/submit-array", os.X_OK)
    assert_runs_the_job(prefix, small_job)
    assert_has_arrow_of_its_own(prefix)
    assert_h5dump_reads(part_paths("out")[0], prefix / "lib/hdf5/plugin")
    [trial] = [code for code in code_blocks(INSTALL_PAGE, "sh") if "trial.logprobs" in code]
    run(["bash", "-ec", trial], env=first_on_path(prefix / "bin"))
    assert read_rows("trial.logprobs")

    (prefix / "share/llmbatch/slurm/mine.sbatch").touch()
    make("uninstall", *where)
    assert files_in(prefix) == {"share/llmbatch/slurm/mine.sbatch"}
    assert not (prefix / "share/doc/llmbatch").exists()


def test_the_default_prefix(tmp_path, monkeypatch):
    monkeypatch.delenv("PREFIX", raising=False)
    make("install", f"DESTDIR={tmp_path}")
    assert {"bin/llmbatch", "lib/hdf5/plugin/libllmbatch-zstd.so"} <= files_in("usr/local")


def test_nccl_is_found_beside_nvcc(tmp_path, monkeypatch):
    monkeypatch.delenv("NCCL_HOME", raising=False)
    Path("include").mkdir()
    Path("include/nccl.h").touch()
    asked = ["CUDA=0", f"NVCC={tmp_path}/bin/nvcc", "--eval=say: ; @echo $$NCCL_HOME", "say"]
    assert make(*asked).stdout == f"{tmp_path}\n"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("PREFIX=~/local", "must start with /"),
        ("CUDA=/opt/cuda", "CUDA must be 0 or 1"),
        ("CUDA_HOME=/none", "holds no bin/nvcc"),
        ("NCCL_HOME=/none", "holds no include/nccl.h"),
        ("ARROW_HOME=/none", "holds no include/parquet"),
        ("HDF5_HOME=/none", "holds no include/hdf5.h"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, setting, message):
    assert message in make("install", f"DESTDIR={tmp_path}/", setting, status=2).stderr
    assert not files_in(tmp_path)


def borrow_objects(build):
    """Saves compiling. They get one date, after that of the sources."""
    for name in ("src", "cuda"):
        shutil.copytree(BUILD / name, build / name, ignore=shutil.ignore_patterns("*.d"))
    shutil.copy(BUILD / "c-settings", build)
    for path in build.rglob("*"):
        os.utime(path, ns=2 * (build.stat().st_mtime_ns,))


@needs_git
def test_the_tarball_builds_and_installs_without_git(small_job, tmp_path, version):
    make("dist", build=tmp_path)
    run(["tar", "xf", f"llmbatch-{version}.tar.gz"])
    source, prefix = tmp_path / f"llmbatch-{version}", tmp_path / "prefix"
    assert files_in(source) == set(run(["git", "ls-files"], cwd=ROOT).stdout.splitlines())
    borrow_objects(source / "build")
    there = {"folder": source, "build": "build"}
    make("CUDA=0", "ARROW=0", **there)

    # As under sudo, which knows nothing of the build's modules and settings.
    installed = make("install", f"PREFIX={prefix}", env={"MPICC": "absent"}, **there)
    assert installed.stdout == f"Installed llmbatch {version}, without CUDA, in {prefix}.\n"
    (source / "src/cli/main.c").touch()
    assert "run make first" in make("install", f"PREFIX={prefix}", status=2, **there).stderr
    shutil.rmtree(source)
    assert_runs_the_job(prefix, small_job)
    assert "`make arrow`" in tokenize_parquet(prefix, status=2).stderr


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="this machine lacks dpkg-dev")
@pytest.mark.skipif(
    not (shutil.which("mpicc") or "").startswith("/usr/bin/"), reason="MPI is not the system's"
)
def test_the_debian_package(small_job, tmp_path, version):
    package = ROOT / make("deb").stdout.removeprefix("Wrote ").strip()
    assert run(["dpkg-deb", "--field", package, "Version"]).stdout.strip() == version
    depends = run(["dpkg-deb", "--field", package, "Depends"]).stdout
    for name in ("libhdf5", "libopenmpi", "libzstd", "libjansson", "libonig", "openmpi-bin"):
        assert name in depends
    run(["dpkg-deb", "--extract", package, "root"])
    assert_runs_the_job(tmp_path / "root/usr", small_job)
    assert_has_arrow_of_its_own(tmp_path / "root/usr")
    [plugins] = tmp_path.glob("root/usr/lib/*/hdf5/serial/plugins")
    assert_h5dump_reads(part_paths("out")[0], plugins)


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=needs_git)])
def test_the_python_package_installs(small_job, tmp_path, version, origin):
    def pip(action, *arguments):
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
        run([sys.executable, "-m", "pip", action, *offline, *arguments])

    if origin == "wheel":
        pip("wheel", ROOT / "src/python")
        pip("install", "--target", "site", f"llmbatch-{version}-py3-none-any.whl")
    else:
        pip("install", "--target", "site", f"git+{ROOT.as_uri()}#subdirectory=src/python")
    script = "import llmbatch, sys; print(llmbatch.__file__, len(llmbatch.Dataset(sys.argv[1])))"
    read = run([sys.executable, "-c", script, small_job.expected], env={"PYTHONPATH": "site"})
    rows = len(read_rows(small_job.expected))
    assert read.stdout == f"{tmp_path}/site/llmbatch/__init__.py {rows}\n"
