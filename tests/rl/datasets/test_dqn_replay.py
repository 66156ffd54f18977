"""Shards that Dopamine's own buffer wrote; see dopamine/make.py."""

import gzip
import pickle
import shutil

import jax
import numpy as np
import pytest

from tests.support.envs import Numbered
from tests.support.resumable import SHARDS
from tests.support.runs import small_dqn
from traxel import UsageError
from traxel.rl.datasets import dqn_replay
from traxel.rl.experience.stored import ShardRota


def drawable(trainer):
    """Returns the stack, action, reward and discount of every transition, by its last frame."""
    store = trainer._experience._store
    batch = jax.device_get(store.ring.transitions(store.replay, jax.numpy.arange(store.ring.capacity), 0.5))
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
    draws = [ShardRota(10, 3, 1).shards_at(0, epoch) for epoch in range(4)]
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


def test_another_games_shards_are_refused():
    with pytest.raises(UsageError, match=r"observation_ckpt\.0\.gz: each observation is"):
        small_dqn("CartPole-v1", dataset=SHARDS)
