"""Every kind of environment is seeded, cut and resumed alike. A fake agent plays them."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from tests.support.compiled_envs import CompiledCounter
from tests.support.envs import Counter, OldCounter
from tests.support.runs import assert_identical
from traxel.rl.collectors.collector import CollectionSettings
from traxel.rl.collectors.factory import make_collector
from traxel.rl.envs.registry import EnvSettings, open_env
from traxel.rl.types import Action, Actor
from traxel.trainer import Learner
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import to_named
from traxel.trainer.schedules.scheduled import Clock

# Its sample is its memory: the count of its calls since the episode began.
COUNTING_ACTOR = Actor(
    act=lambda weights, state, carry, observation, noise: (Action(carry, jnp.zeros_like(carry)), carry + 1),
    draw_noise=lambda key, shape: jnp.zeros(shape),
    initial_carry=lambda n_envs: jnp.zeros(n_envs, jnp.int32),
)


def vector(kind, mode, wrap=False):
    def make(**options):
        context = {"context": "spawn"} if kind is AsyncVectorEnv else {}
        env = kind([functools.partial(Counter, **options)] * 2, autoreset_mode=mode, **context)
        return VectorWrapper(env) if wrap else env

    return make


OWNED = {
    "compiled": CompiledCounter,
    "factory": Counter,
    "old-api": OldCounter,
    **{f"sync-{mode.name}": vector(SyncVectorEnv, mode) for mode in AutoresetMode},
    **{f"async-{mode.name}": vector(AsyncVectorEnv, mode) for mode in AutoresetMode},
    "wrapped-DISABLED": vector(SyncVectorEnv, AutoresetMode.DISABLED, wrap=True),
}
HOST_OWNED = {name: make for name, make in OWNED.items() if name != "compiled"}


@pytest.fixture
def collector():
    opened = []

    def make(factory, n_steps=7, n_envs=2, seed=0, **settings):
        env = open_env(factory, EnvSettings(n_envs=n_envs))
        opened.append(env)
        made = make_collector(env, COUNTING_ACTOR, Devices(), (n_steps, n_envs), CollectionSettings(**settings))
        made.start(seed)
        return made

    yield make
    for env in opened:
        getattr(env, "close", lambda: None)()


def collect(collector, epoch=0):
    return jax.device_get(collector.collect(Learner((), (), ()), epoch, 0, Clock(np.float32(0))))


def transitions(rollout, env):
    return list(zip(rollout.observation[:, env, 0].tolist(), rollout.next_observation[:, env, 0].tolist(), strict=True))


@pytest.mark.parametrize("make", OWNED.values(), ids=OWNED)
def test_a_step_cap_truncates_and_clipping_leaves_returns_raw(collector, make):
    rollout, totals = collect(collector(functools.partial(make, reward=7.0), 4, max_timestep=2, clip_rewards=True))
    assert transitions(rollout, 1) == [(0, 1), (1, 2)] * 2
    assert (rollout.truncated[:, 1].tolist(), rollout.terminated.any()) == ([False, True] * 2, False)
    assert (rollout.reward.max(), totals[:3]) == (1, (4, 56, 8))


@pytest.mark.parametrize("make", [CompiledCounter, Counter])
def test_a_reset_is_seeded_by_seed_environment_and_episode_alone(collector, make):
    def starts(length, n_envs, seed):
        rollout, _ = collect(collector(functools.partial(make, length=length), 3 * length, n_envs, seed))
        return rollout.observation[::length, :2, 1].ravel().tolist()

    assert starts(1, n_envs=2, seed=0) == starts(4, n_envs=3, seed=0)
    assert len({*starts(1, 2, seed=0), *starts(1, 2, seed=1)}) == 12


@pytest.mark.parametrize("make", HOST_OWNED.values(), ids=HOST_OWNED)
def test_every_host_form_gets_the_same_seeds(collector, make):
    assert_identical(collect(collector(make)), collect(collector(Counter)))


@pytest.mark.parametrize("make", OWNED.values(), ids=OWNED)
def test_a_new_collector_goes_on_in_mid_episode(collector, make):
    first, second = collector(make), collector(make, seed=99)
    collect(first)
    assert second.resume(0, to_named(first.state())) is None
    assert_identical(collect(second, epoch=1), collect(first, epoch=1))


def test_gymnasiums_native_vector_environment_yields_no_reset_step(collector):
    rollout, totals = collect(collector(lambda: gymnasium.make_vec("CartPole-v1", 2), n_steps=60))
    assert totals.n_episodes > 6
    assert np.all(rollout.reward == 1)
    moved = rollout.next_observation[..., 0] - rollout.observation[..., 0]
    np.testing.assert_allclose(moved, 0.02 * rollout.observation[..., 1], atol=1e-6)
