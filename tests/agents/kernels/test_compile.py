"""The kernels' cache on disk."""

import numba
import pytest

from recall_rl.agents.kernels.compile import kernel


def fresh_kernel():
    """As a new process would have it."""

    def scaled(value):
        return value * 0x1234567

    return kernel(scaled)


def is_read_from_disk():
    compiled = fresh_kernel()
    assert compiled(2) == 2 * 0x1234567
    return bool(compiled.stats.cache_hits)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert not is_read_from_disk()
    assert is_read_from_disk()
    return tmp_path


@pytest.mark.parametrize(
    ("suffix", "spoil"),
    [
        ("nbi", lambda content: b""),
        ("nbi", lambda content: content[:-20]),
        ("nbi", lambda content: bytes(len(content))),
        ("nbc", lambda content: b""),
        ("nbc", lambda content: content[: len(content) // 2]),
        ("nbc", lambda content: content[:1000] + bytes(500) + content[1500:]),
    ],
)
def test_a_damaged_cache_is_rebuilt(cache, suffix, spoil):
    (path,) = cache.rglob(f"*.{suffix}")
    path.write_bytes(spoil(path.read_bytes()))
    assert not is_read_from_disk()
    assert is_read_from_disk()


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    (path,) = cache.rglob("*.nbi")
    path.unlink()
    path.mkdir()
    assert not is_read_from_disk()
