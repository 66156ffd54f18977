"""Calls reach every environment, and a collector that goes back to a state is told them again."""

import collections
import contextlib
import pickle

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tests.support.compiled_envs import CompiledCounter
from tests.support.curricula import Endless, Levels, stacked, wrapped
from tests.support.envs import OldCounter
from tests.support.runs import assert_identical
from traxel.errors import RunError, UsageError
from traxel.rl import CompiledEnv, EnvStep
from traxel.rl.collectors.collector import CollectionSettings
from traxel.rl.collectors.factory import make_collector
from traxel.rl.envs import plain_data
from traxel.rl.envs.registry import EnvSettings, open_env
from traxel.rl.types import Action, Actor
from traxel.trainer import Learner
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import to_named
from traxel.trainer.schedules.scheduled import Clock

ACTOR = Actor(
    lambda weights, state, carry, observation, noise: (Action(noise, (noise > 0).astype("int32")), carry),
    jax.random.normal,
)


class Driver:
    """A collector of four steps a round."""

    def __init__(self, env, max_resume_steps=1000, **settings):
        self.env = open_env(env, EnvSettings(**settings), default_n_envs=2)
        shape = 4, getattr(self.env, "n_envs", 2)
        self.collector = make_collector(
            self.env, ACTOR, Devices(1), shape, CollectionSettings(max_resume_steps=max_resume_steps)
        )
        self.collector.start(0)

    def call(self, name, /, *args, **kwargs):
        return self.collector.call_envs(name, args, kwargs)

    def play(self, epoch):
        return self.collector.collect(Learner((), (), ()), epoch, 0, Clock(np.float32(0)))[0]

    def state(self):
        return to_named(self.collector.state())

    def teach(self, epochs):
        """Returns each round, and the state after its calls."""
        results = []
        for epoch in epochs:
            rollout = self.play(epoch)
            self.call("distance")
            self.call("harder", by=np.float64(0.5)) if epoch % 4 else self.call("set_level", epoch / 4 + 1)
            results.append((rollout, self.state()))
        return results


@pytest.fixture
def drive():
    with contextlib.ExitStack() as stack:

        def make(*args, **settings):
            driver = Driver(*args, **settings)
            stack.callback(getattr(driver.env, "close", lambda: None))
            return driver

        yield make


WORKERS = {"n_envs": 3, "n_workers": 1, "work_beside_workers": True}
NO_REPLAY = {"max_resume_steps": 0}
PLACES = {
    "local": (wrapped, {}),
    "renewed": (wrapped, {"new_env_per_episode": True}),
    "workers": (wrapped, WORKERS | {"new_env_per_episode": True}),
    "sync": (lambda: SyncVectorEnv([wrapped] * 2), {}),
    "async": (lambda: AsyncVectorEnv([wrapped] * 2, context="forkserver"), {}),
    "saved": (stacked, NO_REPLAY),
    "saved-renewed": (stacked, NO_REPLAY | {"new_env_per_episode": True}),
    "saved-workers": (lambda: wrappers.TimeLimit(Endless(), 17), NO_REPLAY | WORKERS),
    "saved-sync": (lambda: SyncVectorEnv([stacked] * 2), NO_REPLAY),
}


@pytest.mark.parametrize("place", [pytest.param(x, marks=[pytest.mark.slow] * (x == "async")) for x in PLACES])
def test_a_curriculum_goes_on_from_any_state_as_if_unbroken(drive, place):
    env, settings = PLACES[place]
    driver = drive(env, **settings)
    unbroken = driver.teach(range(14))
    assert driver.call("level") == [4.5] * driver.env.n_envs
    assert any(rollout.terminated.any() or rollout.truncated.any() for rollout, _ in unbroken[6:])
    for epoch in (10,) if place == "async" else (10, 0, 5):
        assert driver.collector.resume(0, unbroken[epoch][1]) is None
        assert_identical(driver.state(), unbroken[epoch][1])
        assert_identical(driver.teach(range(epoch + 1, 14)), unbroken[epoch + 1 :])
    with pytest.raises(UsageError, match=r"no method or attribute 'hardr'. Did you mean 'harder'"):
        driver.call("hardr")
    driver.collector.start(0)
    assert_identical(driver.teach(range(2)), unbroken[:2])


def test_answers_come_in_order_and_errors_leave_workers_usable(drive):
    driver, reference = drive(Levels, **WORKERS), drive(Levels, n_envs=3)
    with pytest.raises(RunError, match=r"(?s)'distance_per_episode'.*environment 0.*ZeroDivisionError"):
        driver.call("distance_per_episode")
    with pytest.raises(UsageError, match="answer cannot leave its process"):
        driver.call("generator")
    rollout = driver.play(0)
    assert_identical(rollout, reference.play(0))
    np.testing.assert_array_equal(np.float32(driver.call("distance")), rollout.next_observation[-1, :, 0])
    assert driver.collector.resume(0, driver.state()) is None


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "message"),
    [
        ("reset", (), {}, "the trainer alone"),
        (3, (), {}, "takes the name"),
        ("level", (3,), {}, "is an attribute"),
        ("set_level", (print,), {}, "cannot go into a checkpoint"),
        ("set_level", (np.array([None]),), {}, "array of type object"),
        ("log_in", ("me", "hunter2"), {}, "secret, under 'password'"),
        ("log_in", ("me",), {"password": b"hunter2"}, "secret, under 'password'"),
        ("set_level", ({"api_key": "hunter2"},), {}, "secret"),
        ("set_level", ("https://me:hunter2@example.invalid",), {}, "secret"),
        ("set_wrapper_attr", ("api_key", "hunter2"), {}, "secret"),
        ("set_wrapper_attr", ("levle", 3), {}, "Did you mean 'level'. To make a new one, add force=True"),
    ],
)
def test_a_refused_call_leaves_no_trace(drive, name, args, kwargs, message):
    driver = drive(Levels)
    with pytest.raises(UsageError, match=message) as error:
        driver.call(name, *args, **kwargs)
    assert ("hunter2" in str(error.value), "calls" in driver.state(), driver.call("level")) == (False, False, [1, 1])


def test_each_environment_gets_its_own_arguments_behind_the_old_api(drive):
    class Keeps(OldCounter):
        def keep(self, items):
            items.append("seen")
            self.items = items

    driver, given = drive(Keeps), ["a"]
    driver.call("keep", given)
    driver.collector.resume(0, driver.state())
    assert (given, driver.call("items")) == (["a"], [["a", "seen"]] * 2)


def test_an_answer_does_not_change_with_its_environment(drive):
    class Counting(Levels):
        def harder(self):
            self.counts["harder"] += 1

    driver = drive(Counting, n_envs=1)
    driver.call("set_wrapper_attr", "counts", {"harder": 0}, force=True)
    before = driver.call("counts")
    driver.call("harder")
    assert (before, driver.call("counts")) == ([{"harder": 0}], [{"harder": 1}])


def test_plain_data_keeps_its_types_and_builds_nothing_else():
    value = {"a": (np.float32(0.1), np.eye(2, dtype=np.int8), 2**100, {b"x"}), 3: collections.deque([None], 4)}
    assert repr(plain_data.decode(plain_data.encode(value))) == repr(value)
    assert repr(plain_data.decode(plain_data.encode([np.str_("a"), jnp.ones(1)]))) == repr(["a", np.ones(1, "f")])
    with pytest.raises(UsageError, match=r"refers to builtins.print"):
        plain_data.decode(pickle.dumps(print))


def test_many_calls_take_little_room(drive):
    driver, assigning = drive(Levels, n_envs=1), drive(Levels, n_envs=1)
    for n in range(1500):
        driver.call("harder")
        driver.call("distance")
        assigning.call("set_wrapper_attr", "level", n)
        assigning.call("level")
    for epoch in range(8):  # The episode that the calls fell into ends.
        driver.play(epoch)
        assigning.play(epoch)
    for each, most_bytes, level in (driver, 1000, 1501), (assigning, 120, 1499):
        assert each.state()["calls"].nbytes < most_bytes
        assert (each.collector.resume(0, each.state()), each.call("level")) == (None, [level])


def test_a_getter_that_fails_on_a_new_environment_is_passed_over_and_a_setter_is_not(drive):
    class Fragile(Levels):
        def harder(self):
            self.level += 1 / self.n_episodes

    driver = drive(Fragile)
    for epoch in range(16):
        driver.play(epoch)
        if epoch == 7:
            driver.call("distance_per_episode")
    assert driver.collector.resume(0, driver.state()) is None
    for epoch in range(8):
        driver.play(epoch)
    driver.call("harder")
    with pytest.raises(UsageError, match=r"'harder' fails there .ZeroDivisionError"):
        driver.collector.restart(0, driver.state())


def test_new_episodes_begin_at_the_level_that_was_reached(drive):
    driver = drive(Levels, max_resume_steps=1)
    saved = driver.teach(range(3))[-1][1]
    assert "longer than max_resume_steps" in driver.collector.resume(0, saved)
    more = drive(Levels, n_envs=3)
    more.collector.restart(0, saved)
    for each in driver, more:
        assert each.collector.resume(0, each.state()) is None
        assert set(each.play(3).observation[0, :, 1]) == {2}
    with pytest.raises(UsageError, match="cannot pass between compiled ones and Gymnasium's"):
        drive(CompiledCounter()).collector.restart(0, saved)


@pytest.mark.parametrize("make", [Levels, lambda: SyncVectorEnv([Levels] * 2)], ids=["single", "vector"])
def test_a_ready_made_environment_is_never_told_twice(drive, make):
    env = make()
    driver = drive(env)
    driver.call("level")
    assert driver.collector.resume(0, driver.state()) is None
    saved = driver.teach(range(2))[-1][1]
    for going_back in lambda: driver.collector.start(0), lambda: drive(env).collector.resume(0, saved):
        with pytest.raises(UsageError, match="no new one can be made"):
            going_back()
    fresh = drive(make())
    assert (fresh.collector.resume(0, saved), fresh.call("level")[0]) == (None, 1.5)


@pytest.mark.parametrize(
    ("env", "message"),
    [("CartPole-v1", "Set env_backend='gymnasium'"), (lambda: gymnasium.make_vec("CartPole-v1", 2), "has no `call`")],
)
def test_environments_that_cannot_be_reached_say_so(drive, env, message):
    with pytest.raises(UsageError, match=message):
        drive(env).call("gravity")


class Tiring(gymnasium.RewardWrapper):
    """Has state, and no way to save it."""

    def reset(self, **options):
        self.n_steps = 0
        return super().reset(**options)

    def reward(self, reward):
        self.n_steps += 1
        return reward / self.n_steps


class CountsResets(gymnasium.Wrapper):
    n_resets = 0

    def reset(self, **options):
        self.n_resets += 1
        return super().reset(**options)

    def get_resume_state(self):
        return self.n_resets

    def set_resume_state(self, state):
        self.n_resets = state


def test_a_wrapper_that_cannot_be_saved_is_replayed_or_named(drive):
    driver = drive(lambda: Tiring(Endless()), max_resume_steps=4)
    results = driver.teach(range(2))
    assert driver.collector.resume(0, results[0][1]) is None
    assert_identical(driver.teach([1]), results[1:])
    assert "if Tiring had get_resume_state" in driver.collector.resume(0, results[1][1])
    np.testing.assert_array_equal(np.float32(driver.call("position")), results[1][0].next_observation[-1, :, 0])
    assert "not those whose state was saved" in drive(Levels).collector.resume(0, results[0][1])


def test_a_wrappers_own_state_goes_on_top_of_a_replay(drive):
    driver = drive(lambda: CountsResets(Levels()))
    results = driver.teach(range(12))
    n_resets = (results[-1][1]["episode"] + 1).tolist()
    assert (driver.collector.resume(0, results[-1][1]), driver.call("n_resets")) == (None, n_resets)


def test_a_life_that_is_lost_just_after_a_resume_counts():
    class Dying(Endless):
        def reset(self, **options):
            self.lives = 99
            return super().reset(**options)[0], {"lives": self.lives}

        def step(self, action):
            self.lives -= action
            return *super().step(action)[:4], {"lives": self.lives}

        def get_resume_state(self):
            return self.lives

        def set_resume_state(self, state):
            self.lives = state

    envs, seeds = open_env(Dying, EnvSettings(n_envs=2)), np.zeros(2, int)
    envs.reset(np.ones(2, bool), seeds)
    envs.step(np.array([1, 1]))
    states = envs.get_resume_states()
    envs.reset(np.ones(2, bool), seeds)
    assert (envs.set_resume_states(states), envs.step(np.array([0, 1])).lost_life.tolist()) == (True, [False, True])


def test_a_vector_environment_that_resets_itself_keeps_its_states_for_new_episodes(drive):
    driver = drive(lambda: wrappers.vector.ClipReward(SyncVectorEnv([Endless] * 2), 0, 1))
    (_, saved), positions = driver.teach([1])[0], driver.call("position")
    driver.play(2)
    assert "resets itself" in driver.collector.resume(0, saved)
    assert (driver.call("position"), driver.call("first_level")) == (positions, [1.5, 1.5])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_what_an_async_vector_environment_cannot_do_is_said(drive):
    driver = drive(AsyncVectorEnv([Endless], context="forkserver"))
    with pytest.raises(UsageError, match="cannot hand each environment its own state"):
        driver.state()
    with pytest.raises(RunError, match=r"ZeroDivisionError.*With n_workers"):
        driver.call("distance_per_episode")


def test_half_of_the_protocol_is_refused(drive):
    class Half(Levels):
        get_resume_state = Endless.get_resume_state

    with pytest.raises(UsageError, match="Half has only one of"):
        drive(Half)


class Windy(CompiledEnv):
    observation_space, action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,)), gymnasium.spaces.Discrete(2)
    max_episode_steps = 6
    physics = {"wind": 1, "kind": "steady"}  # noqa: RUF012
    n_traces = collections.Counter()  # noqa: RUF012

    def __init__(self):
        self.is_calm, self.gusts = False, jnp.zeros(2)

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, state, action, key):
        Windy.n_traces["step"] += 1
        state += 0 if self.is_calm else self.physics["wind"] + self.gusts[0]
        return EnvStep(state, state, 0.0, False)

    def harder(self):
        self.physics["wind"] += 0.1
        self.gusts = self.gusts.at[0].add(1)
        return self.physics["wind"]

    def change(self, name, value):
        setattr(self, name, value)


def test_a_compiled_environment_takes_changes_as_arguments(drive):
    env = Windy()
    driver = drive(env)

    def speed(epoch):
        rollout = driver.play(epoch)
        return float((rollout.next_observation - rollout.observation).mean())

    assert (speed(0), driver.call("harder"), speed(1)) == (1, [1.1, 1.1], pytest.approx(2.1))
    saved, n_traces = driver.state(), Windy.n_traces["step"]
    assert (driver.call("harder")[0], speed(2), Windy.n_traces["step"]) == (1.1 + 0.1, pytest.approx(3.2), n_traces)
    assert driver.collector.resume(0, saved) is None
    assert (driver.call("harder")[0], speed(2)) == (1.1 + 0.1, pytest.approx(3.2))
    assert (env.physics["wind"], env.gusts[0]) == (1, 0)
    driver.collector.start(0)
    assert speed(0) == 1


def test_a_change_that_compiled_code_would_miss_is_refused(drive):
    driver = drive(Windy())
    for name, value, message in [
        ("is_calm", True, "jnp.where in place of `if`"),
        ("physics", {"wind": 1, "kind": "gusty"}, "changes physics/kind"),
        ("level", 2, "adds, removes or rebuilds level"),
        ("max_episode_steps", 9, "return `truncated`"),
    ]:
        with pytest.raises(UsageError, match=message):
            driver.call("change", name, value)
    assert "parameters" not in driver.state()
    env = Windy()
    env.push = lambda: env.physics["wind"]
    with pytest.raises(UsageError, match=r"Windy.push cannot be copied"):
        drive(env).call("harder")
    env = Windy()
    env.weather = env.physics
    with pytest.raises(UsageError, match="lies in two attributes"):
        drive(env).call("harder")
