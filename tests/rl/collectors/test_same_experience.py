"""For one scripted game, every backend hands the learner the same transitions: those in `EPISODES`."""

import contextlib
import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

from tests.support.runs import replay_of, small_dqn, small_ppo
from tests.support.scripted_envs import GOAL, TIME_LIMIT, CopyingTrack, NativeTracks, OldTrack, Track
from traxel import UsageError, extend, models
from traxel.rl import CompiledEnv, EnvStep
from traxel.rl.algorithms.ppo.settings import PPOSettings
from traxel.rl.algorithms.ppo.trainer import solve_by_ppo
from traxel.rl.collectors import host
from traxel.rl.collectors.collector import CollectionSettings
from traxel.rl.collectors.factory import make_collector
from traxel.rl.envs.registry import EnvSettings, open_env
from traxel.rl.networks.base import BodySettings
from traxel.rl.types import Action, Actor
from traxel.trainer import Learner
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.schedules.scheduled import Clock

NEXT_STEP, SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
SCRIPT = np.array([[0, 0, 0, 0], [4, 0, 0, 0], [1, 0, 1, 0]], np.int32)
# The episode that each environment repeats: observation, action, reward, next observation, and how it ends.
EPISODES = [
    [
        ([0, 0], 0, 11, [1, 1], ""),
        ([1, 1], 0, 22, [2, 2], ""),
        ([2, 2], 0, 33, [3, 3], ""),
        ([3, 3], 0, 44, [4, 4], "truncated"),
    ],
    [([0, 0], 4, 51, [5, 1], "terminated")],
    [([0, 0], 1, 21, [2, 1], ""), ([2, 1], 0, 32, [3, 2], ""), ([3, 2], 1, 53, [5, 3], "terminated")],
]


def follow_script(weights, state, time, observation, noise):
    """It knows the time only from its memory, which must therefore be cleared at the right steps."""
    action = jnp.asarray(SCRIPT)[jnp.arange(3), time]
    return Action(action, action), time + 1


ACTOR = Actor(follow_script, lambda key, shape: jnp.zeros(shape), lambda n_envs: jnp.zeros(n_envs, jnp.int32))


class CompiledTrack(CompiledEnv):
    observation_space, action_space, max_episode_steps = Track.observation_space, Track.action_space, TIME_LIMIT

    def reset(self, key):
        return jnp.zeros(2), jnp.zeros(2)

    def step(self, state, action, key):
        state += jnp.array([action + 1, 1])
        return EnvStep(state, state, 10 * state[0] + state[1], state[0] >= GOAL)


def sync(mode, wrapper=lambda env: env):
    return lambda: wrapper(SyncVectorEnv([Track] * 3, autoreset_mode=mode))


def in_processes(mode):
    track = CopyingTrack if mode is SAME_STEP else Track
    return lambda: AsyncVectorEnv([track] * 3, context="spawn", autoreset_mode=mode)


def native(mode, other_mode):
    return lambda: [NativeTracks(3, each) for each in (mode, other_mode)][0]  # noqa: RUF015


BACKENDS = {
    "list": (Track, {}),
    "renewed": (Track, {"new_env_per_episode": True}),
    "old-api": (OldTrack, {}),
    "workers": (Track, {"n_workers": 1, "work_beside_workers": True}),
    "compiled": (CompiledTrack, {}),
    **{f"sync-{mode.name}": (sync(mode), {}) for mode in AutoresetMode},
    **{f"async-{mode.name}": (in_processes(mode), {}) for mode in AutoresetMode},
    **{f"wrapped-{mode.name}": (sync(mode, VectorWrapper), {}) for mode in AutoresetMode},
    **{f"info-list-{mode.name}": (sync(mode, DictInfoToList), {}) for mode in AutoresetMode},
    "native-NEXT_STEP": (native(NEXT_STEP, SAME_STEP), {}),
    "native-SAME_STEP": (native(SAME_STEP, NEXT_STEP), {}),
}


@contextlib.contextmanager
def opened(backend):
    make, settings = BACKENDS[backend]
    env = open_env(make, EnvSettings(n_envs=3, **settings))
    with contextlib.nullcontext() if backend == "compiled" else contextlib.closing(env):
        yield env


def columns(env, n_steps, n_rounds, **options):
    """Returns each environment's transitions, in the form of `EPISODES`."""
    collector = make_collector(env, ACTOR, Devices(1), (n_steps, 3), CollectionSettings(), **options)
    collector.start(0)
    rounds = [collector.collect(Learner((), (), ()), i, 0, Clock(np.float32(0)))[0] for i in range(n_rounds)]
    steps = jax.tree.map(lambda *parts: np.concatenate(parts).swapaxes(0, 1), *(r._replace(carry=()) for r in rounds))
    ends = np.char.add(np.where(steps.terminated, "terminated", ""), np.where(steps.truncated, "truncated", ""))
    if options.get("keeps_reset_steps"):
        ends = np.char.add(ends, np.where(steps.valid, "", ", not valid"))
    fields = steps.observation, steps.action, steps.reward, steps.next_observation, ends
    return [list(zip(*(field[index].tolist() for field in fields), strict=True)) for index in range(3)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_gives_the_scripted_transitions(backend):
    expected = [list(itertools.islice(itertools.cycle(episode), 35)) for episode in EPISODES]
    with opened(backend) as env:
        assert columns(env, n_steps=5, n_rounds=7) == expected
        if getattr(env, "resets_itself", False):
            assert columns(env, n_steps=1, n_rounds=35) == expected


def test_an_on_policy_learner_gets_no_step_that_an_earlier_policy_chose():
    # Environment 1 needs three steps for its two episodes. The others' third steps are left out.
    with opened("native-NEXT_STEP") as env:
        long, short, _ = columns(env, n_steps=2, n_rounds=2, is_on_policy=True)
    assert short == EPISODES[1] * 4
    assert long[:3] == [EPISODES[0][0], (*EPISODES[0][1][:4], "truncated"), EPISODES[0][3]]


@pytest.mark.parametrize("backend", ["native-NEXT_STEP", "wrapped-NEXT_STEP"])
def test_a_learner_that_takes_reset_steps_loses_no_transition(backend):
    with opened(backend) as env:
        found = columns(env, n_steps=3, n_rounds=4, is_on_policy=True, keeps_reset_steps=True)
    for column, episode in zip(found, EPISODES, strict=True):
        reset = (episode[-1][3], episode[0][1], 0, [0, 0], "terminated, not valid")
        assert column == list(itertools.islice(itertools.cycle([*episode, reset]), 12))


@pytest.mark.parametrize("memory", [None, "gru"])
def test_ppo_learns_nothing_from_a_step_that_is_not_valid(memory):
    body = BodySettings(model=models.MLP((4,)), memory=memory)
    problem = extend.Problem(Track.observation_space, Track.action_space, body, 3, None)

    def extra_losses(batch):
        return {"own": (batch.value**2).mean()}

    solution = solve_by_ppo(problem, PPOSettings(n_passes=1, normalize_rewards=True), 18, extra_losses=extra_losses)
    algorithm, key, clock = solution.algorithm, jax.random.key(0), Clock(np.float32(0))
    learner = jax.jit(algorithm.init)(key)
    with opened("native-NEXT_STEP") as env:
        collector = make_collector(env, algorithm.actor, Devices(1), (6, 3), CollectionSettings(), True, True)
        collector.start(0)
        rollout, _ = collector.collect(learner, 0, 0, clock)
    learn = jax.jit(algorithm.learn)

    def after_spoiling(where):
        spoilt = rollout._replace(
            observation=np.where(where[..., None], 7, rollout.observation), reward=np.where(where, 9, rollout.reward)
        )
        learned, metrics = learn(learner, spoilt, key, clock)
        return np.hstack([leaf.ravel() for leaf in jax.tree.leaves((learned.weights, metrics))])

    usual = after_spoiling(np.zeros_like(rollout.valid))
    assert not rollout.valid.all()
    np.testing.assert_array_equal(after_spoiling(~rollout.valid), usual)
    assert (after_spoiling(rollout.valid) != usual).any()


def test_an_environment_that_is_always_ahead_is_cut_once_it_is_far_ahead(monkeypatch):
    monkeypatch.setattr(host, "MAX_STEPS_AHEAD", 2)
    with opened("native-NEXT_STEP") as env:
        long = columns(env, n_steps=1, n_rounds=7)[0]
    # Five rounds take 9 steps, of which 8 are its transitions. So 3 wait, and are dropped.
    first, second = EPISODES[0][:2]
    assert long == [*EPISODES[0], (*first[:4], "truncated"), first, second]


def test_ppo_counts_every_step_of_a_next_step_vector_environment():
    env, steps = NativeTracks(2, NEXT_STEP), []
    env.step = lambda actions, step=env.step: steps.append(actions) or step(actions)
    with small_ppo(env) as ppo:
        ppo.run(32)
    assert len(steps) == 16


def test_dqn_keeps_every_step_of_a_next_step_vector_environment(tmp_path):
    with small_dqn(lambda: gymnasium.make_vec("CartPole-v1", 16), tmp_path, n_envs=16, replay_capacity=2000) as dqn:
        dqn.run(960)
    rows = replay_of(tmp_path)
    position, _, angle, _ = rows["observation"].T
    assert (int((rows["back"] > 0).sum()), int(rows["truncated"].sum())) == (960, 0)
    np.testing.assert_array_equal(rows["terminated"], (abs(position) > 2.4) | (abs(angle) > np.radians(12)))
    assert abs(rows["observation"][rows["back"] == 0]).max() <= 0.05


SHARED = Track()


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: SyncVectorEnv([lambda: SHARED] * 2), {}, "one object again and again"),
        (lambda: AsyncVectorEnv([Track], context="spawn", autoreset_mode=SAME_STEP), {}, "reuses its observation"),
        (lambda: AsyncVectorEnv([Track], context="spawn", shared_memory=False), {}, "takes a reset for a step"),
        (lambda: NativeTracks(2, NEXT_STEP), {"trajectory_dump_dir": "played"}, "would get broken episodes"),
    ],
)
def test_a_vector_environment_whose_steps_would_be_wrong_is_refused(tmp_path, monkeypatch, make, settings, message):
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(make()) as env, pytest.raises(UsageError, match=message):
        small_ppo(env, "run", n_envs=env.num_envs, **settings)
    assert list(tmp_path.iterdir()) == []


def test_a_factory_of_one_object_is_refused_in_workers_too():
    track = Track()
    with pytest.raises(UsageError, match="one object again and again"):
        open_env(lambda: track, EnvSettings(n_envs=2, n_workers=1))
