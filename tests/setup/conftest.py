import shutil

import pytest

from tests.support.resuming import PROJECT, add_old_runs


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with the model `base`, its data, sft.yaml and dpo.yaml, and no run."""
    folder = tmp_path / "project"
    shutil.copytree(PROJECT, folder, ignore=shutil.ignore_patterns("stopped"))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def old_runs(project):
    return add_old_runs()
