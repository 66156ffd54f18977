"""However an environment offers its mask, and wherever it runs, the learner gets the same one."""

import contextlib
import functools
import itertools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

from tests.rl.collectors.test_same_experience import ACTOR, EPISODES, CompiledTrack
from tests.support.runs import small_ppo
from tests.support.scripted_envs import GOAL, Offering, Track
from tests.support.shops import ORDER, TWO_ORDERS, Shop
from traxel import UsageError
from traxel.rl import masks
from traxel.rl.collectors import host_resume
from traxel.rl.collectors.collector import CollectionSettings
from traxel.rl.collectors.factory import make_collector, make_evaluator
from traxel.rl.collectors.host_calls import CallHistory
from traxel.rl.collectors.host_episodes import HostEpisodes
from traxel.rl.envs.host.vector import _reset_overwrites_observation
from traxel.rl.envs.registry import EnvSettings, open_env
from traxel.trainer import Learner
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import to_named
from traxel.trainer.schedules.scheduled import Clock

NO_LEARNER = Learner((), (), ())
WAYS = ("info", "observation", "method")


class CompiledWithMethod(CompiledTrack):
    goal = GOAL

    def action_masks(self, state):
        return (jnp.arange(5) != state[1] + 1) & (state[0] < self.goal)

    def set_goal(self, goal):
        self.goal = goal


class CompiledWithKey(CompiledWithMethod):
    observation_space = Offering("observation").observation_space

    def reset(self, key):
        return jnp.zeros(2), self._observe(jnp.zeros(2))

    def step(self, state, action, key):
        result = super().step(state, action, key)
        return result._replace(observation=self._observe(result.state))

    def _observe(self, state):
        return {"state": state, "action_mask": self.action_masks(state)}


def vector(way, mode, wrapper=lambda env: env, kind=SyncVectorEnv):
    return lambda: wrapper(kind([functools.partial(Offering, way)] * 3, autoreset_mode=mode))


IN_PROCESSES = functools.partial(AsyncVectorEnv, context="spawn")
BACKENDS = {
    **{f"list-{way}": (functools.partial(Offering, way), {}) for way in WAYS},
    **{
        f"{name}-{mode.name}-{way}": (vector(way, mode, wrapper), {})
        for name, wrapper in [("sync", lambda env: env), ("wrapped", VectorWrapper), ("info-list", DictInfoToList)]
        for mode in AutoresetMode
        for way in WAYS
    },
    "async-method": (vector("method", AutoresetMode.NEXT_STEP, kind=IN_PROCESSES), {}),
    "workers": (functools.partial(Offering, "info"), {"n_workers": 1, "work_beside_workers": True}),
    "compiled-method": (CompiledWithMethod, {}),
    "compiled-observation": (CompiledWithKey, {}),
}


@contextlib.contextmanager
def opened(make, **settings):
    env = open_env(make, EnvSettings(**{"n_envs": 3, "action_masks": True} | settings))
    with contextlib.closing(env) if hasattr(env, "close") else contextlib.nullcontext():
        yield env


def started(env, n_steps=9, **settings):
    collector = make_collector(env, ACTOR, Devices(1), (n_steps, 3), CollectionSettings(**settings))
    collector.start(0)
    return collector


def collect(collector):
    return collector.collect(NO_LEARNER, 0, 0, Clock(np.float32(0)))[0]


def all_but(time):
    return [int(action != time + 1) for action in range(5)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_observation_has_its_own_mask_and_a_terminal_one_allows_everything(backend):
    make, settings = BACKENDS[backend]
    with opened(make, **settings) as env:
        rollout, space = collect(started(env)), env.observation_space
    state = Track.observation_space
    assert masks.unmasked_space(space) == (spaces.Dict(state=state) if backend.endswith("observation") else state)
    (seen, before), (_, after) = masks.split(space, rollout.observation), masks.split(space, rollout.next_observation)
    for index, episode in enumerate(EPISODES):
        steps = list(itertools.islice(itertools.cycle(episode), 9))
        assert jax.tree.leaves(seen)[0][:, index].tolist() == [step[0] for step in steps]
        assert before[:, index].tolist() == [all_but(step[0][1]) for step in steps]
        assert after[:, index].tolist() == [[1] * 5 if x[4] == "terminated" else all_but(x[3][1]) for x in steps]


class Masking(Track):
    def __init__(self, mask_of):
        super().__init__()
        self.action_masks = lambda: mask_of(self.state)


class CompiledMasking(CompiledTrack):
    def __init__(self, mask_of):
        self.action_masks = mask_of


def stuck_at_three_two(state):
    return np.ones(5, bool) & ((state[0] != 3) | (state[1] != 2))


@pytest.mark.parametrize("kind", [Masking, CompiledMasking])
def test_an_empty_mask_is_an_error_that_names_the_step_unless_the_episode_ends_there(kind):
    message = "environment 2 allows nothing at step 2 of its episode 0"
    with opened(lambda: kind(stuck_at_three_two)) as env:
        with pytest.raises(UsageError, match=message):
            collect(started(env))
        with pytest.raises(UsageError, match=message):
            make_evaluator(env, ACTOR, Devices(1), 3, None, False).play(NO_LEARNER, 0, 0.0)
        assert collect(started(env, max_timestep=2)).next_observation[masks.MASK].all()


@pytest.mark.parametrize("kind", [Masking, CompiledMasking])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.ones(4), r"must have 5 entries.*shape \(4,\)"),
        (True, r"must have 5 entries.*shape \(\)"),
        ([0, 1, 4, 0, 0], "only 1 or True"),
        ([0, -np.inf, 0, 0, 0], "only 1 or True"),
        ("11111", "must have 5 entries"),
    ],
)
def test_a_mask_of_another_form_is_refused(kind, mask, message):
    with pytest.raises(UsageError, match=message), opened(lambda: kind(lambda state: mask)) as env:
        collect(started(env))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Track, "gave no mask"),
        (CompiledTrack, "CompiledTrack gives no mask"),
        ("Pendulum-v1", "Discrete and MultiDiscrete"),
    ],
)
def test_masks_are_refused_where_there_are_none(make, message):
    with pytest.raises(UsageError, match=message), opened(make) as env:
        started(env)


def test_the_mask_of_several_choices_may_be_one_array_or_a_tuple():
    space, flat = spaces.MultiDiscrete([2, 3]), [1, 0, 0, 1, 1]
    for given in flat, np.array([flat]), (np.int8([1, 0]), np.int8([0, 1, 1])), [[1, 0], [0, 1, 1]]:
        assert masks.in_one_row(space, given).tolist() == flat
    assert masks.in_one_row(spaces.MultiDiscrete([2, 2]), np.eye(2)).tolist() == [1, 0, 0, 1]
    with pytest.raises(UsageError, match=r"shape \(3,\) and \(2,\)"):
        masks.in_one_row(space, (np.ones(3), np.ones(2)))
    cut = masks.join((), np.uint8([[0, 0, 0, 1, 0], [0, 0, 0, 1, 0]]))
    opened_up = masks.at_episode_end(space, cut, np.array([False, False]), np.array([True, False]))
    assert opened_up[masks.MASK].tolist() == [[1, 1, 0, 1, 0], [0, 0, 0, 1, 0]]


@pytest.mark.parametrize("space", [ORDER, TWO_ORDERS])
def test_a_resume_takes_no_forbidden_action_while_an_environment_waits_for_its_episode(space):
    make = functools.partial(Shop, space)
    with opened(make, n_envs=8) as env:
        episodes, log = HostEpisodes(env, None, False), host_resume.ActionLog(space, 100)
        episodes.start(0, 0)
        for _ in range(20):
            order, day = episodes.observation[masks.MASK][:, :4].sum(axis=1, dtype=int) - 1, episodes.length
            log.rows.append(order if space == ORDER else np.stack([order, 7 + day % 2], axis=1))
            episodes.step(log.rows[-1])
        log.trim(episodes.length)
        saved = to_named(host_resume.snapshot(episodes, log, {}))
    assert len(set(episodes.length)) > 2
    with opened(make, n_envs=8) as env:
        restarted, reason = host_resume.restore(HostEpisodes(env, None, False), log, CallHistory({}), 0, saved)
    assert (restarted.any(), reason) == (False, None)


def test_the_probe_of_a_same_step_vector_environment_takes_no_forbidden_action():
    class Unchanging(Shop):
        def step(self, action):
            assert action.tolist() == [0, 7]
            return self.reset(seed=0)[0], 0.0, False, False, {"action_mask": [1, 0, 0, 0, 1, 0]}

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"action_mask": [1, 0, 0, 0, 1, 0]}

    assert not _reset_overwrites_observation(Unchanging(TWO_ORDERS), has_masks=True)


def test_a_call_changes_the_mask_of_a_compiled_environment():
    with opened(CompiledWithMethod) as env:
        collector = started(env)
        collector.call_envs("set_goal", (3,), {})
        with pytest.raises(UsageError, match="environment 0 allows nothing at step 3"):
            collect(collector)


@pytest.mark.parametrize(
    ("env", "source"),
    [("Taxi-v4", r"info['action_mask']"), (CompiledWithMethod, "the method action_masks"), (Track, None)],
)
def test_a_run_that_ignores_a_mask_names_the_setting_once(tmp_path, caplog, env, source):
    with caplog.at_level(logging.WARNING, "traxel"), small_ppo(env) as ppo:
        ppo.reset(tmp_path)
    warnings = [message for message in caplog.messages if "action_masks=True" in message]
    assert [source in message for message in warnings] == [True] * bool(source)
