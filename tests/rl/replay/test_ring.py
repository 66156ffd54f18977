"""What is drawn from a replay, against a plain list of what went in."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from traxel.extend import Rollout
from traxel.rl.algorithms.returns import td_lambda_returns
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.heads import QNetwork
from traxel.rl.replay.priorities import Priorities
from traxel.rl.replay.store import ReplayStore
from traxel.trainer.devices import Devices

CAPACITY, N_ENVS, ROUND, HISTORY, N_STEPS, GAMMA = 40, 2, 3, 3, 3, 0.5


def make_store(location="device", capacity=CAPACITY, space=None, history=HISTORY):
    body = BodySettings(len_history_for_policy=history)
    network = QNetwork(space or spaces.Box(0, 1e6, ()), spaces.Discrete(2), body, dueling=False)
    store = ReplayStore(network, Devices(), capacity=capacity, location=location, n_envs=N_ENVS, is_prioritized=True)
    store.fill(())
    return store


class Driver:
    def __init__(self, location):
        self.store = store = make_store(location)
        self.add = jax.jit(store.ring.add)
        self.everything = jax.jit(
            lambda replay: store.ring.transitions(replay, jax.numpy.arange(CAPACITY), GAMMA, N_STEPS)
        )

    def play(self, endings):
        """Each observation is a new number, and so is the reward on the way to it. Returns the episodes."""
        self.store.fill(())
        numbers, episodes = iter(range(1, 10**6)), []
        under_way = [None] * N_ENVS
        for block in np.reshape(endings, (-1, ROUND, N_ENVS)):
            before, after = np.zeros((2, ROUND, N_ENVS), np.float32)
            for (time, env), ending in np.ndenumerate(block):
                if under_way[env] is None:
                    episodes.append({"seen": [next(numbers)]})
                    under_way[env] = episodes[-1]
                episode = under_way[env]
                episode["seen"].append(next(numbers))
                before[time, env], after[time, env] = episode["seen"][-2:]
                episode["ending"] = ending
                under_way[env] = episode if ending == "on" else None
            action = np.int32(before[..., None] % 2)
            rollout = Rollout(before, action, after, block == "terminated", block == "truncated", after)
            self.store.replay, *new = self.add(self.store.replay, rollout)
            if self.store.is_on_host:
                self.store.keep_on_host(*new)
        return episodes, next(numbers) - 1

    def drawn(self):
        batch = jax.device_get(self.everything(self.store.replay))
        rows = zip(*(column[batch.is_whole].tolist() for column in batch[:5]), strict=True)
        return sorted(rows)


def expected_transitions(episodes, oldest):
    for episode in episodes:
        seen = episode["seen"]
        padded = [seen[0]] * (HISTORY - 1) + seen
        for t in range(len(seen) - 1):
            end = min(t + N_STEPS, len(seen) - 1)
            reward = sum(GAMMA**k * seen[t + 1 + k] for k in range(end - t))
            discount = 0 if end == len(seen) - 1 and episode["ending"] == "terminated" else GAMMA ** (end - t)
            if padded[t] >= oldest:
                yield padded[t : t + HISTORY], [seen[t] % 2], reward, discount, padded[end : end + HISTORY]


@pytest.fixture(scope="module", params=["device", "host"])
def driver(request):
    return Driver(request.param)


ROUNDS = st.lists(
    st.lists(st.sampled_from(["on"] * 5 + ["terminated", "truncated"]), min_size=6, max_size=6), min_size=1, max_size=14
)


@settings(max_examples=25)
@given(ROUNDS)
def test_stacks_and_returns_stay_inside_episodes_even_after_a_reload(driver, endings):
    episodes, n_cells = driver.play(endings)
    expected, store = sorted(expected_transitions(episodes, n_cells - CAPACITY + 1)), driver.store
    assert driver.drawn() == expected
    span = store.span()
    assert (span.stop, len(span)) == (n_cells, min(n_cells, CAPACITY))  # Each observation is stored once.
    store.restore({"first_row": span.start, "capacity": 0}, [(span.start, *store.read(span.start))], False)
    assert driver.drawn() == expected


def test_draws_are_uniform_over_transitions(driver):
    driver.play(["on", "terminated", "on", "on", "truncated", "on"] * 3)
    store = driver.store
    is_step = np.asarray(store.replay.cells.back) > 0
    for slots in (
        store.ring.draw_uniformly(store.replay, jax.random.key(0), 18_000),
        store.replay.priorities.draw(jax.random.key(0), 18_000)[0],
    ):
        counts = np.bincount(slots, minlength=CAPACITY)
        assert counts[is_step] == pytest.approx([1000] * 18, rel=0.12)
        assert counts[~is_step].sum() < 200


def test_draws_follow_updated_priorities():
    priorities = jax.device_put(Priorities.of(np.zeros(5000)))
    priorities = priorities.updated(np.int32([3, 4999, 700, 700, 2**31 - 1]), np.float32([1, 6, 3, 3, 5]))
    slots, values = priorities.draw(jax.random.key(0), 1000)
    assert dict(zip(*np.unique(slots, return_counts=True), strict=True)) == {3: 100, 700: 300, 4999: 600}
    assert (set(values.tolist()), priorities.largest) == ({1, 3, 6}, 6)


def test_td_lambda_by_hand():
    # One episode lies at 2 -> 0 -> 3 and is cut there; the step at 1 terminates.
    reward, discount, value = np.float32([[2, 7, 1, 4], [0.5, 0, 0.5, 0.5], [20, 99, 10, 40]])
    returns = td_lambda_returns(reward, discount, value, np.int32([3, -1, 0, -1]), 0.25)
    last = 4 + 0.5 * 40
    middle = 2 + 0.5 * (0.75 * 20 + 0.25 * last)
    assert returns.tolist() == [middle, 7, 1 + 0.5 * (0.75 * 10 + 0.25 * middle), last]


def test_a_million_atari_frames_fit_in_seven_and_a_half_gigabytes(monkeypatch):
    monkeypatch.setattr("traxel.rl.replay.store._host_memory", lambda: 8e9)
    store = make_store("auto", 10**6, spaces.Box(0, 255, (84, 84), np.uint8), history=4)
    held = sum(leaf.nbytes for leaf in jax.tree.leaves((store.replay, store._host_observations)))
    assert store.is_on_host
    assert 84 * 84 * 10**6 < held <= store.n_bytes < 7.5e9
