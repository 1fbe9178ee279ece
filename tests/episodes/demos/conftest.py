import pytest

from recall_rl import read_demos


@pytest.fixture
def read(tmp_path):
    """The episodes of a file with these bytes."""

    def read_bytes(data, name="expert.demo"):
        (tmp_path / name).write_bytes(data)
        return list(read_demos(tmp_path / name).episodes.values())

    return read_bytes
