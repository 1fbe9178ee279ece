import pytest

from dev import DEMO
from tests.toolkit.cli.commands import succeed


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's run folder, which no test may change, and what it printed."""
    folder = tmp_path_factory.mktemp("demo") / "run"
    return folder, succeed("train", "Memory1D-v0", *DEMO, "--seed", 0, "--out", folder).out


@pytest.fixture
def fault(tmp_path, monkeypatch):
    """The file that sets off Faulty-v0."""
    monkeypatch.setenv("RECALL_TEST_FAULT", str(tmp_path / "fault"))
    return tmp_path / "fault"
