import os
import stat

import jax
import pytest

from traxel.cli.compilation_cache import use_compilation_cache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    before = jax.config.jax_compilation_cache_dir
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield tmp_path / "traxel" / "jax"
    jax.config.update("jax_compilation_cache_dir", before)


@pytest.mark.parametrize("exists", [False, True])
def test_the_cache_is_the_users_alone(cache, exists):
    if exists:
        cache.mkdir(0o755, parents=True)
    use_compilation_cache()
    assert (jax.config.jax_compilation_cache_dir, stat.S_IMODE(cache.stat().st_mode)) == (str(cache), 0o700)


def test_the_cache_keeps_the_gibibyte_that_was_used_last(cache):
    cache.mkdir(parents=True)
    for name, (read, written) in {"old": (20, 20), "old but read": (40, 10), "new": (30, 30)}.items():
        (cache / name).touch()
        os.truncate(cache / name, 400 << 20)  # A hole, which takes no room.
        os.utime(cache / name, (read, written))
    use_compilation_cache()
    assert {path.name for path in cache.iterdir()} == {"old but read", "new"}


def test_another_users_cache_is_not_used(cache, monkeypatch, messages):
    monkeypatch.setattr(os, "getuid", lambda: cache.parent.parent.stat().st_uid + 1)
    use_compilation_cache()
    assert (jax.config.jax_compilation_cache_dir != str(cache), "another user's" in messages.text) == (True, True)
