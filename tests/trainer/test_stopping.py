"""Signals inside a user's program, and runs that stop because a number is not finite."""

import functools
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import optax
import pytest

from tests.support.compiled_envs import CompiledCounter, Probe
from tests.support.envs import Counter, Faulty
from tests.support.resumable import Saboteur
from tests.support.runs import assert_identical, python_environment, record_of, small_loop, small_ppo
from traxel import RunError, UsageError


def test_the_users_handler_is_put_back_and_called_after_the_save(tmp_path):
    saved_steps = []

    def handler(number, frame):
        saved_steps.append(record_of(tmp_path)["step"])

    before = signal.signal(signal.SIGTERM, handler), signal.getsignal(signal.SIGINT)
    try:
        with small_loop(tmp_path, monitor=Saboteur([signal.SIGTERM] * 2, 7, "training")) as loop:
            with pytest.raises(SystemExit, match="143"):
                loop.run(100)
            assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == (handler, before[1])
    finally:
        signal.signal(signal.SIGTERM, before[0])
    assert saved_steps == [8]


def test_a_trainer_goes_on_after_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with small_loop(monitor=Saboteur([signal.SIGINT], 7, "training")) as loop, small_loop() as unbroken:
            with pytest.raises(KeyboardInterrupt):
                loop.run_until(20)
            loop.run_until(20)
            unbroken.run_until(20)
            assert_identical(loop.state, unbroken.state)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_trainer_runs_off_the_main_thread(tmp_path):
    with small_loop(tmp_path) as loop, ThreadPoolExecutor() as threads:
        threads.submit(loop.run, 6).result()
    assert record_of(tmp_path)["step"] == 6


@pytest.mark.parametrize("source", ["observation", "reward"])
def test_a_fault_in_a_host_environment_is_named_and_never_saved(tmp_path, source):
    with small_ppo(functools.partial(Faulty, source, at=19), tmp_path, save_every_n=1, clip_rewards=True) as trainer:
        with pytest.raises(RunError, match=f"Stopped at step 37: the {source} from environment 0 is not finite"):
            trainer.run(160)
        with pytest.raises(UsageError, match="Call reset"):
            trainer.save()
    assert record_of(tmp_path)["step"] == 32


def test_a_fault_in_a_compiled_environment_is_named():
    env = Probe(lambda coin, action, step: jnp.where(step == 10, jnp.nan, 0), length=99)
    with small_ppo(env) as trainer, pytest.raises(RunError, match="step 21: the reward from environment 0"):
        trainer.run(160)


class BlindsItself(CompiledCounter):
    def step(self, state, action, key):
        result = super().step(state, action, key)
        return result._replace(observation=result.observation / (result.state[0] - 2))


@pytest.mark.parametrize(
    "eval_env", [BlindsItself, *(functools.partial(Faulty, f, at=2) for f in ("observation", "reward"))]
)
def test_a_fault_in_evaluation_is_named(eval_env):
    with (
        small_ppo(Counter, eval_env=eval_env, n_eval_episodes=2) as trainer,
        pytest.raises(RunError, match="in evaluation is not finite"),
    ):
        trainer.evaluate()


def exploding_at(first_step):
    return {"optimizer": optax.sgd, "learning_rate": lambda step: jnp.where(step >= first_step, jnp.inf, 0.01)}


@pytest.mark.parametrize(
    ("first_step", "message"),
    [
        (11, "step 13: the loss is"),
        (12, "step 13: the weight dense_0/bias is"),
        (14, "step 15: the evaluation loss is"),
    ],
)
def test_a_supervised_run_that_diverges_keeps_its_checkpoint(tmp_path, first_step, message):
    with small_loop(tmp_path, task=exploding_at(first_step), save_every_n=1, checkpoints_at=[13]) as loop:
        with pytest.raises(RunError, match=message):
            loop.run(100)
        loop.reset(tmp_path)
        assert loop.step == (13 if first_step == 14 else 10)


def test_a_weight_is_checked_whatever_its_name(tmp_path):
    def init(key, inputs):
        return {"tower": {"training": {"scale": jnp.ones((4, 3))}}}

    model = init, lambda weights, inputs: inputs @ weights["tower"]["training"]["scale"]
    with (
        small_loop(tmp_path, model=model, task=exploding_at(0), checkpoints_at=[1]) as loop,
        pytest.raises(RunError, match="step 1: the weight tower/training/scale"),
    ):
        loop.run(2)


class OnceHuge(Counter):
    def __init__(self, source):
        super().__init__(length=99)
        self.source = source

    def step(self, action):
        observation, reward, *rest = super().step(action)
        scale = 1e30 if self.count == 20 else 1
        return (observation * scale, reward, *rest) if self.source == "observation" else (observation, scale, *rest)


@pytest.mark.parametrize("source", ["observation", "reward"])
def test_statistics_that_overflow_are_never_saved(tmp_path, source):
    settings = {f"normalize_{source}s": True, "save_every_n": 1}
    with (
        small_ppo(functools.partial(OnceHuge, source), tmp_path, **settings) as trainer,
        pytest.raises(RunError, match=r"step 48: .* is not finite.*huge observation"),
    ):
        trainer.run(160)
    assert record_of(tmp_path)["step"] == 32


def test_what_starts_infinite_may_stay_so(tmp_path):
    def with_best_loss(learning_rate):
        return optax.chain(optax.sgd(learning_rate), optax.contrib.reduce_on_plateau(accumulation_size=99))

    with small_loop(tmp_path, task={"optimizer": with_best_loss}) as loop:
        loop.run(1)
    assert [slot for name, slot in record_of(tmp_path)["slots"].items() if name.endswith("best_value")] == [jnp.inf]


HANGS = """
import ctypes, sys
from tests.support.envs import Counter
from tests.support.runs import small_ppo

class Hangs(Counter):
    def step(self, action):
        print(flush=True)
        lock, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
        libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)  # In C, where no handler runs.

small_ppo(Hangs).run(16)
"""


@pytest.mark.slow
def test_a_second_sigterm_ends_a_run_that_hangs():
    with subprocess.Popen([sys.executable, "-c", HANGS], env=python_environment(), stdout=subprocess.PIPE) as run:
        try:
            assert run.stdout.readline()
            run.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                run.wait(1)
            run.terminate()
            assert run.wait(60) == 143
        finally:
            run.kill()


def test_a_policy_that_diverges_keeps_its_checkpoint(tmp_path):
    with (
        small_ppo(output_dir=tmp_path, **exploding_at(32)) as trainer,
        pytest.raises(RunError, match="step 48: the metric train/combined_loss"),
    ):
        trainer.run(160)
    assert record_of(tmp_path)["step"] == 16
