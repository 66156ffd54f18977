"""What is drawn from a replay, against a plain list of what went in."""

import itertools

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.runs import assert_identical
from traxel.extend import Rollout
from traxel.rl.algorithms.returns import td_lambda_returns
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.kinds import QNetwork
from traxel.rl.replay.priorities import Priorities
from traxel.rl.replay.settings import ReplaySpec
from traxel.rl.replay.store import ReplayStore
from traxel.rl.replay.transitions import take
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import to_named

CAPACITY, N_ENVS, ROUND, HISTORY, N_STEPS, GAMMA = 40, 2, 3, 3, 3, 0.5
LOST = -1


def make_store(location="device", capacity=CAPACITY, space=None, history=HISTORY):
    body = BodySettings(len_history_for_policy=history)
    network = QNetwork(space or spaces.Box(0, 1e6, ()), spaces.Discrete(2), body, dueling=False)
    spec = ReplaySpec(1, priority_exponent=1.0)
    store = ReplayStore(network, Devices(), capacity=capacity, location=location, n_envs=N_ENVS, spec=spec)
    store.fill(())
    return store


class Driver:
    def __init__(self, location):
        self.store = store = make_store(location)
        self.add = jax.jit(store.ring.add)
        self.everything = jax.jit(
            lambda replay: store.ring.n_step_transitions(replay, jax.numpy.arange(CAPACITY), GAMMA, N_STEPS)
        )

    def play(self, endings):
        """Each observation is a new number, and so is the reward on the way to it. Returns the episodes."""
        self.store.fill(())
        self.numbers, self.episodes, self.under_way = iter(range(1, 10**6)), [], [None] * N_ENVS
        return self.play_on(endings)

    def play_on(self, endings):
        numbers, episodes, under_way = self.numbers, self.episodes, self.under_way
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
        return episodes, max(episode["seen"][-1] for episode in episodes)

    def drawn(self):
        batch = jax.device_get(self.everything(self.store.replay))
        rows = zip(*(column[batch.is_whole].tolist() for column in batch[:5]), strict=True)
        return sorted(rows)


def expected_transitions(episodes, held):
    """`held` are the observations that are in the replay."""
    for episode in episodes:
        seen = episode["seen"]
        padded = [seen[0]] * (HISTORY - 1) + seen
        for t in range(len(seen) - 1):
            end = t + len(list(itertools.takewhile(held.__contains__, seen[t + 1 : t + 1 + N_STEPS])))
            reward = sum(GAMMA**k * seen[t + 1 + k] for k in range(end - t))
            discount = 0 if end == len(seen) - 1 and episode["ending"] == "terminated" else GAMMA ** (end - t)
            if end > t and all(number in held for number in padded[t : t + HISTORY]):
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
    episodes, n_rows = driver.play(endings)
    expected, store = sorted(expected_transitions(episodes, range(n_rows - CAPACITY + 1, n_rows + 1))), driver.store
    assert driver.drawn() == expected
    span = store.span()
    assert (span.stop, len(span)) == (n_rows, min(n_rows, CAPACITY))  # Each observation is stored once.
    store.restore(to_named(store.state()), [(span.start, *store.read(span.start))], span.stop, False)
    assert driver.drawn() == expected


def saved_in_segments(store, n_rows):
    """Returns the state, the segments and the end row."""
    span = store.span()
    rows = next(store.read(span.start), {})
    starts = range(0, len(span), n_rows)
    segments = [(span.start + at, {name: x[at : at + n_rows] for name, x in rows.items()}) for at in starts]
    return to_named(store.state()), segments, span.stop


def priority_by_observation(store):
    span = store.span()
    values = np.ravel(store.replay.priorities.levels[0])[np.arange(span.start, span.stop) % store.ring.capacity]
    return dict(zip(store.transitions_at(np.arange(span.start, span.stop)).observation.tolist(), values, strict=True))


@settings(max_examples=30)
@given(ROUNDS, st.sets(st.integers(0, 7)) | st.just(set(range(8))), ROUNDS)
def test_a_replay_that_lost_segments_keeps_the_rest_and_nothing_crosses_a_gap(driver, before, lost, after):
    episodes, n_seen = driver.play(before)
    store, indices = driver.store, np.arange(CAPACITY)
    weights = np.where(store.replay.transitions.previous_offset > 0, np.float32(indices + 1), 0)
    store.replay = store.replay._replace(priorities=jax.device_put(Priorities.of(weights)))
    old_priorities = priority_by_observation(store)
    state, segments, end_row = saved_in_segments(store, 5)
    left = [segment for index, segment in enumerate(segments) if index not in lost]
    held = [number for _, rows in left for number in rows["observation"].tolist()]

    store.restore(state, left, end_row, True)
    expected = sorted(expected_transitions(episodes, set(held)))
    assert driver.drawn() == expected
    priorities = priority_by_observation(store)
    assert list(priorities) == held
    assert all(priorities[number] in (0, old_priorities[number]) for number in held)
    steps = [pair for episode in episodes for pair in itertools.pairwise(episode["seen"]) if set(pair) <= set(held)]
    assert all(priorities[number] == old_priorities[number] for _, number in steps)
    assert store.replay.priorities.levels[-1].sum() == sum(priorities.values())
    assert len(left) == len(segments) or store.span().start >= end_row  # No row of the log is given new contents.

    # Episodes under way go on. One whose latest observation was lost stores it again, as the first that is known.
    for env, episode in enumerate(driver.under_way):
        if episode and episode["seen"][-1] not in held:
            driver.under_way[env] = {"seen": [LOST, episode["seen"][-1]]}
            episodes.append(driver.under_way[env])
            episode["seen"][-1] = LOST
    again = {episode["seen"][-1] for episode in driver.under_way if episode}
    n_seen_later = driver.play_on(after[:2])[1]
    held_later = set(priority_by_observation(store))
    assert held_later <= {*held, *again, *range(n_seen + 1, n_seen_later + 1)}
    drawn = driver.drawn()
    assert drawn == sorted(expected_transitions(episodes, held_later))

    whole = jax.device_get(store.replay)
    store.restore(*saved_in_segments(store, 7), True)
    in_use = np.arange(store.span().start, store.span().stop) % CAPACITY
    assert_identical(
        *(
            x._replace(transitions=take(x.transitions, in_use), next_offset=x.next_offset[in_use])
            for x in (whole, jax.device_get(store.replay))
        )
    )
    assert driver.drawn() == drawn


def test_draws_are_uniform_over_transitions(driver):
    driver.play(["on", "terminated", "on", "on", "truncated", "on"] * 3)
    store = driver.store
    is_step = np.asarray(store.replay.transitions.previous_offset) > 0
    for indices in (
        store.ring.draw_uniformly(store.replay, jax.random.key(0), 18_000),
        store.replay.priorities.draw(jax.random.key(0), 18_000)[0],
    ):
        counts = np.bincount(indices, minlength=CAPACITY)
        assert counts[is_step] == pytest.approx([1000] * 18, rel=0.12)
        assert counts[~is_step].sum() < 200


def test_draws_follow_updated_priorities():
    priorities = jax.device_put(Priorities.of(np.zeros(5000)))
    priorities = priorities.updated(np.int32([3, 4999, 700, 700, 2**31 - 1]), np.float32([1, 6, 3, 3, 5]))
    indices, values = priorities.draw(jax.random.key(0), 1000)
    assert dict(zip(*np.unique(indices, return_counts=True), strict=True)) == {3: 100, 700: 300, 4999: 600}
    assert (set(values.tolist()), priorities.largest) == ({1, 3, 6}, 6)


def test_td_lambda_by_hand():
    # One episode lies at 2 -> 0 -> 3 and is cut there; the step at 1 terminates.
    reward, discount, value = np.float32([[2, 7, 1, 4], [0.5, 0, 0.5, 0.5], [20, 99, 10, 40]])
    returns = td_lambda_returns(reward, discount, value, np.int32([3, -1, 0, -1]), 0.25)
    last = 4 + 0.5 * 40
    middle = 2 + 0.5 * (0.75 * 20 + 0.25 * last)
    assert returns.tolist() == [middle, 7, 1 + 0.5 * (0.75 * 10 + 0.25 * middle), last]


def test_a_million_atari_frames_fit_in_seven_and_a_half_gigabytes(monkeypatch):
    monkeypatch.setattr("traxel.settings.memory.host_memory", lambda: 8e9)
    store = make_store("auto", 10**6, spaces.Box(0, 255, (84, 84), np.uint8), history=4)
    held = sum(leaf.nbytes for leaf in jax.tree.leaves((store.replay, store._host_observations)))
    assert store.is_on_host
    assert 84 * 84 * 10**6 < held <= store.n_bytes < 7.5e9


def test_draws_are_exact_where_an_accelerator_rounds_products(monkeypatch):
    """A TPU rounds the inputs of a product of default precision to bfloat16."""
    bind = jax.lax.dot_general_p.bind

    def rounding(*operands, precision, **options):
        rounded = [jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7) for x in operands]
        return bind(*(operands if precision else rounded), precision=precision, **options)

    monkeypatch.setattr(jax.lax.dot_general_p, "bind", rounding)
    priorities = jax.device_put(Priorities.of(np.full(4096, 1.0039)))  # Halfway between two bfloat16.
    with jax.default_matmul_precision(None):  # The other tests run at the highest.
        indices, _ = jax.jit(lambda: priorities.draw(jax.random.key(0), 4096 * 4))()
    assert set(np.bincount(indices, minlength=4096).tolist()) <= {3, 4, 5}
