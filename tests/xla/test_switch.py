"""`TRAXEL_PLAIN_JAX=1` turns every speed trick off."""

import collections
import ctypes
import functools
import os
import platform

import jax
import numpy as np
import optax
import pytest

import traxel
from tests.support.runs import record_of, small_loop, small_ppo
from tests.trainer.test_subclassing import Halving
from traxel import UsageError
from traxel._xla import cpu_rewrites, numpy_program

VARIABLE = "TRAXEL_PLAIN_JAX"
SGD = {"optimizer": optax.sgd, "n_passes": 1}


@pytest.fixture
def tricks(monkeypatch):
    """Counts the uses of each, where it takes effect."""
    used = collections.Counter()

    def watch(holder, name, trick, counts=lambda *arguments, **keywords: True):
        original = getattr(holder, name)

        def watched(*arguments, **keywords):
            used.update([trick] * bool(counts(*arguments, **keywords)))
            return original(*arguments, **keywords)

        monkeypatch.setattr(holder, name, watched)

    watch(cpu_rewrites, "_rewrite", "rewrites")
    watch(numpy_program, "_run", "numpy")
    watch(jax, "jit", "compiler options", lambda *arguments, **keywords: keywords.get("compiler_options"))
    watch(ctypes, "CDLL", "malloc", lambda name, *arguments, **keywords: name is None)
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES"))]:
        monkeypatch.delenv(name)
    return used


def train_and_act(folder):
    with small_ppo("CartPole-v1", folder, env_backend="gymnasium", **SGD) as ppo, small_loop() as loop:
        ppo.run(32)
        loop.run(3)
        return ppo.state.weights, loop.state.weights, traxel.load_policy(folder)(np.float32([0, 1, 0, -1]))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Most of the tricks are for a CPU.")
def test_no_trick_is_used_and_only_the_rounding_changes(tmp_path, monkeypatch, tricks):
    monkeypatch.setenv(VARIABLE, "1")
    plain = train_and_act(tmp_path / "plain")
    assert not tricks
    monkeypatch.setenv(VARIABLE, "0")
    quick = train_and_act(tmp_path / "quick")
    has_glibc = platform.libc_ver()[0] == "glibc"
    assert set(tricks) == {"rewrites", "numpy", "compiler options", *["malloc"] * has_glibc}
    jax.tree.map(lambda first, second: np.testing.assert_allclose(first, second, atol=1e-5), plain, quick)


def test_the_runs_of_a_group_train_in_turn(tmp_path, monkeypatch, tricks, compilations):
    monkeypatch.setenv(VARIABLE, "1")
    runs = traxel.train_group(functools.partial(small_ppo, **SGD), tmp_path, 16, n_seeds=2, random_seed=0)
    assert [record_of(run)["step"] for run in runs[""]] == [16, 16]
    assert not tricks
    assert not any("every_run" in each["fun_name"] for each in compilations)


@pytest.mark.parametrize(("before", "after"), ["01", "10", "11"])
def test_a_resume_in_the_other_mode_says_that_it_is_inexact(tmp_path, monkeypatch, messages, before, after):
    for value in before, after:
        monkeypatch.setenv(VARIABLE, value)
        with Halving(tmp_path) as trainer:
            trainer.run(1)
        assert record_of(tmp_path)["is_plain_jax"] == (value == "1")
    assert (f"inexact: rounding differs between the checkpoint's {VARIABLE}={before}" in messages.text) == (
        before != after
    )


@pytest.mark.parametrize("value", ["true", "", "2"])
def test_another_value_is_refused_before_anything_is_written(tmp_path, monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(UsageError, match=f"{VARIABLE} is '{value}'. Set it to 1"):
        small_ppo("CartPole-v1", tmp_path / "run")
    assert not (tmp_path / "run").exists()
