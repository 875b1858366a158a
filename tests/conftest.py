"""Settings for every Python test. This file also puts tests/ on the module path."""

import importlib

import pytest

pytest.register_assert_rewrite("support.harness", "support.small_jobs")


@pytest.fixture(autouse=True)
def _work_in_own_folder(tmp_path, monkeypatch):
    """Each test starts in its own empty folder, so relative paths are safe to use."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _check_leaks_of_ranks(request, monkeypatch):
    """The tests marked `threads` cover what a job does only with several ranks."""
    if request.node.get_closest_marker("threads"):
        monkeypatch.setattr("support.harness.checks_leaks_under_mpirun", True)


@pytest.fixture(scope="session")
def small_job(tmp_path_factory):
    return importlib.import_module("support.small_jobs").SmallJob(
        tmp_path_factory.mktemp("small-job")
    )
