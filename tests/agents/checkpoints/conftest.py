import pytest

from tests.agents.checkpoints.models import ppo


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


@pytest.fixture
def trained(path):
    """A model that has been trained, so that no fresh one equals it, and saved at `path`."""
    model = ppo().learn(64)
    model.save(path)
    return model
