"""Shards that Dopamine's own buffer wrote; see dopamine/make.py."""

import gzip
import pickle
import shutil

import jax
import numpy as np
import pytest

from tests.support.envs import Numbered
from tests.support.resumable import SHARDS
from tests.support.runs import files_of, replay_of, small_dqn
from traxel import RunError, UsageError
from traxel.rl.datasets import dqn_replay
from traxel.rl.experience.stored import ShardSchedule


class Endless(Numbered):
    def reset(self, *, seed=None, options=None):
        return np.zeros((2, 2), np.uint8), {}

    def step(self, action):
        return np.zeros((2, 2), np.uint8), 0.0, False, False, {}


def drawable(trainer):
    """Returns the stack, action, reward and discount of every transition, by its last frame."""
    store = trainer._source.experience._store
    batch = jax.device_get(store.ring.n_step_transitions(store.replay, jax.numpy.arange(store.ring.capacity), 0.5))
    columns = batch.observation[..., 0, 0], batch.action[:, 0], np.round(100 * batch.reward), batch.discount
    return {row[0][-1]: row for row in zip(*(column[batch.is_whole].tolist() for column in columns), strict=True)}


@pytest.mark.parametrize("piece_bytes", [12, 1 << 20])
def test_junk_and_padding_are_never_drawn_and_no_stack_spans_episodes(monkeypatch, piece_bytes):
    monkeypatch.setattr(dqn_replay, "_PIECE_BYTES", piece_bytes)
    with small_dqn(None, dataset=SHARDS, len_history_for_policy=4) as trainer:
        found = drawable(trainer)
    # In shard 2 the ring has gone round: 101 to 103 are overwritten, and the last episode is cut by the file's end.
    firsts = {n: first for first, last in [(1, 6), (7, 12), (109, 111)] for n in range(first, last + 1)}
    firsts |= {107: 104, 108: 104}
    expected = {
        n: ([max(n - back, first) for back in (3, 2, 1, 0)], n % 3, n, 0 if n in (6, 108) else 0.5)
        for n, first in firsts.items()
    }
    assert {n: row for n, row in found.items() if n < 113} == expected
    assert {n: row[0] for n, row in found.items() if n >= 113} == {116: [113, 114, 115, 116], 117: [114, 115, 116, 117]}


def test_one_shard_at_a_time_and_every_one_in_turn():
    with small_dqn(
        Numbered, dataset=SHARDS, n_resident_shards=1, redraw_every_n=2, len_history_for_policy=4
    ) as trainer:
        is_later = []
        for _ in range(4):
            trainer.train_epoch()
            (in_later_shard,) = {n > 100 for n in drawable(trainer)}
            is_later.append(in_later_shard)
    assert is_later in ([False, False, True, True], [True, True, False, False])
    assert trainer.settings["replay_capacity"] < 20
    draws = [ShardSchedule(10, 3, 1).shards_at(0, epoch) for epoch in range(4)]
    assert ({len(set(draw)) for draw in draws}, set(np.ravel(draws))) == ({3}, set(range(10)))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("$store$_observation_ckpt.2.gz", lambda data: data[:-20], "observation cannot be read"),
        ("$store$_reward_ckpt.0.gz", lambda data: b"", "reward cannot be read"),
        ("$store$_terminal_ckpt.2.gz", None, "terminal cannot be read"),
        (
            "episode_end_indices_ckpt.0.gz",
            lambda data: gzip.compress(pickle.dumps(print)),
            "it refers to builtins.print",
        ),
    ],
)
def test_a_bad_shard_is_refused_by_file_and_field(tmp_path, name, damage, message):
    path = shutil.copytree(SHARDS, tmp_path / "shards") / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(UsageError, match=message) as refusal:
        small_dqn(Numbered, dataset=path.parent)
    assert str(refusal.value).startswith(str(path))


def change_a_reward(folder, suffix):
    path = folder / f"$store$_reward_ckpt.{suffix}.gz"
    with gzip.open(path) as file:
        rewards = np.load(file)
    with gzip.open(path, "wb") as file:
        np.save(file, 2 * rewards)


@pytest.mark.slow
def test_a_change_to_any_shard_is_noticed_but_a_move_is_none(tmp_path):
    shards, run = shutil.copytree(SHARDS, tmp_path / "shards"), tmp_path / "run"
    settings = {"n_resident_shards": 1, "redraw_every_n": 1, "len_history_for_policy": 4}
    with small_dqn(Numbered, run, dataset=shards, **settings) as trainer:
        trainer.run(16)
        change_a_reward(shards, 0 if max(drawable(trainer)) > 100 else 2)  # The one that is not in memory.
        with pytest.raises(RunError, match="has changed since"):
            trainer.run(16)
    before = files_of(run)
    with pytest.raises(UsageError, match="allow_new_data"):
        small_dqn(Numbered, run, dataset=shards, **settings)
    assert files_of(run) == before
    with small_dqn(Numbered, run, dataset=SHARDS, **settings) as moved:
        assert moved.step == 16
    with small_dqn(Numbered, run, dataset=shards, allow_new_data=True, **settings) as chosen:
        assert any("dataset" in change.name for change in chosen.changes)


def test_a_replay_is_prefilled_once_and_other_data_for_it_is_refused(tmp_path):
    shards, run = shutil.copytree(SHARDS, tmp_path / "shards"), tmp_path / "run"
    with small_dqn(Endless, run, prefill_dataset=shards) as trainer:
        trainer.run(16)
    change_a_reward(shards, 0)
    with pytest.raises(UsageError, match="did not fill and cannot fill now"):
        small_dqn(Endless, run, prefill_dataset=shards)
    shutil.rmtree(shards)
    with small_dqn(Endless, run, prefill_dataset=shards) as resumed:
        assert resumed.step == 16


def test_the_default_capacity_grows_for_a_prefill_and_a_run_keeps_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("traxel.rl.algorithms.dqn.trainer._DEFAULT_CAPACITY", 20)
    with small_dqn(Endless, tmp_path, prefill_dataset=SHARDS, replay_capacity=None) as trainer:
        trainer.run(16)
    assert set(range(1, 13)) <= set(replay_of(tmp_path)["observation"][:, 0, 0].tolist())
    with small_dqn(Endless, tmp_path, replay_capacity=None) as resumed:
        assert resumed.settings["replay_capacity"] == trainer.settings["replay_capacity"] > 20


def test_a_new_run_on_a_dataset_is_conservative_and_an_old_one_stays_as_it_was(tmp_path):
    with small_dqn(Numbered, dataset=SHARDS) as new, small_dqn(Endless) as online:
        assert (new.settings["cql_weight"], online.settings["cql_weight"]) == (0.3, 0)
    with small_dqn(Numbered, tmp_path, dataset=SHARDS, cql_weight=0) as old:
        old.run(16)
    with small_dqn(Numbered, tmp_path, dataset=SHARDS) as resumed:
        assert (resumed.settings["cql_weight"], resumed.changes) == (0, [])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": SHARDS, "exploration_rate": 0.5}, "collects nothing.* Set exploration_rate=None"),
        ({"dataset": SHARDS, "max_timestep": 5, "n_workers": 2}, "Set n_workers=0 and max_timestep=None"),
        ({"prefill_dataset": SHARDS, "redraw_every_n": 5}, "no DQN Replay dataset.* Set redraw_every_n=None"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        small_dqn(Endless, **settings)


def test_another_games_shards_are_refused():
    with pytest.raises(UsageError, match=r"observation_ckpt\.0\.gz: each observation is"):
        small_dqn("CartPole-v1", dataset=SHARDS)
