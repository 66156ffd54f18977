"""Action masks in the replay trainers, in datasets, and in a policy's calls. The shop raises on a forbidden action."""

import functools
import json
import shutil

import gymnasium
import h5py
import jax
import minari
import numpy as np
import pytest
from gymnasium import spaces
from safetensors import safe_open

import traxel
from tests.rl.datasets.test_minari import collect
from tests.support.resumable import SHARDS
from tests.support.runs import record_of, replay_of, small_awr, small_dqn
from tests.support.shops import Shop, shop_with_two_orders
from traxel import UsageError, models, rl
from traxel.rl.datasets.dump import Dump
from traxel.rl.datasets.formats import open_dataset
from traxel.rl.given_masks import as_mask_batch
from traxel.rl.masks import MASK
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.kinds import PolicyAndValue
from traxel.trainer.named_arrays import under

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author, a link and more.

SEEN = {"stock": 1, "day": [2.0]}
OFFLINE = {"action_masks": True, "replay_capacity": None}
with_own_key = functools.partial(Shop, mask_in="observation")


def fitting(stock):
    return np.arange(4) <= 3 - np.asarray(stock)[..., None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run that plays at random, with each part of DQN that looks at other actions than the one taken."""
    folder = tmp_path_factory.mktemp("masked")
    parts = {"double": True, "dueling": True, "cql_weight": 1, "loss": "squared", "priority_exponent": 0.5}
    sizes = {"n_envs": 8, "n_interactions_per_epoch": 400, "n_updates_per_round": 1, "replay_capacity": 300}
    parts |= {"n_step_return": 1}  # Keeps the targets, and so the losses, small.
    play = {"action_masks": True, "exploration_rate": 1.0, "trajectory_dump_dir": folder / "data"}
    with small_dqn(Shop, folder / "run", **parts | sizes | play) as dqn:
        dqn.run(1200)
    return folder


@pytest.fixture(scope="module")
def policy(folder):
    return traxel.load_policy(folder / "run", seed=0)


def test_dqn_explores_evenly_among_the_allowed_actions(folder):
    episodes = list(minari.MinariDataset(folder / "data/data"))
    stock = np.concatenate([each.observations["stock"][:-1] for each in episodes])
    order = np.concatenate([each.actions for each in episodes])
    for level in (1, 2):
        shares = np.bincount(order[stock == level], minlength=4) / np.sum(stock == level)
        np.testing.assert_allclose(shares, fitting(level) / (4 - level), atol=0.07)
    assert set(episodes[0].observations) == {"stock", "day"}
    np.testing.assert_equal(np.concatenate([each.infos["action_mask"][:-1] for each in episodes]), fitting(stock))


def test_no_forbidden_value_reaches_a_loss_or_a_mean(folder):
    history = traxel.load_history(folder / "run")
    for tag in ("train/td_loss", "train/cql_loss", "train/q_mean"):
        assert all(abs(value) < 10 for _, value in history.get("train", tag)), tag


def test_every_call_of_a_policy_obeys_the_mask(policy):
    assert (policy.takes_action_mask, policy.observation_space) == (True, Shop().observation_space)
    q = policy.apply({}, SEEN, action_mask=[1, 1, 1, 1])["action_parameters"]
    assert policy.value(SEEN, action_mask=[True] * 4) == pytest.approx(q.max())
    batch, only = [SEEN] * 4, np.eye(4, dtype=np.int8)
    assert policy(batch, action_mask=only).tolist() == policy(batch, 1e12, action_mask=only).tolist() == [0, 1, 2, 3]
    assert policy([SEEN | {"action_mask": mask} for mask in only]).tolist() == [0, 1, 2, 3]
    assert [policy(SEEN | {"action_mask": mask}) for mask in only] == [0, 1, 2, 3]
    step = jax.jit(lambda mask: policy.step(None, SEEN, action_mask=mask)[1])
    assert [step(mask) for mask in only] == [0, 1, 2, 3]
    drawn = policy([SEEN] * 400, 1e12, action_mask=np.tile([1, 0, 0, 1], (400, 1)))
    assert np.bincount(drawn) / 400 == pytest.approx([0.5, 0, 0, 0.5], abs=0.08)


@pytest.mark.parametrize(
    ("observation", "mask", "message"),
    [
        (SEEN, None, "needs the environment's mask"),
        (SEEN, [1, 1, 1], "must have 4 entries"),
        (SEEN, [0, 1, 2, 3], "but holds 2"),
        (SEEN, {"action_mask": [1, 1, 1, 1]}, "must have 4 entries"),
        ([SEEN] * 2, [[1, 1, 1, 1], [0, 0, 0, 0]], "mask of observation 1 allows nothing"),
        ([SEEN] * 2, [1, 1, 1, 1], "needs 2 action masks"),
    ],
)
def test_a_bad_mask_is_refused(policy, observation, mask, message):
    with pytest.raises(UsageError, match=message):
        policy(observation, action_mask=mask)


def test_a_tuple_of_whole_masks_is_never_read_as_parts():
    rows = np.array([[1, 1, 0], [0, 1, 0], [0, 1, 1]])
    np.testing.assert_equal(as_mask_batch(spaces.Discrete(3), tuple(rows), 3), rows)
    square, rows = spaces.MultiDiscrete([2, 2]), np.array([[1, 1, 0, 1], [1, 0, 1, 0]])
    for given in (tuple(rows), tuple((row[:2], row[2:]) for row in rows)):
        np.testing.assert_equal(as_mask_batch(square, given, 2), rows)
    with pytest.raises(UsageError, match="one for each choice, or one for each observation"):
        as_mask_batch(square, (rows[:, :2], rows[:, 2:]), 2)


def test_without_the_setting_masks_are_named_or_refused(folder, caplog):
    with rl.BehaviorCloning(dataset=folder / "data") as cloning, pytest.raises(UsageError, match="without masks"):
        cloning.policy(SEEN, action_mask=[1, 1, 1, 1])
    assert "has action masks. To obey them, set action_masks=True" in caplog.text
    with pytest.raises(UsageError, match="has no 'action_mask'"):
        rl.BehaviorCloning(dataset=SHARDS, action_masks=True)


def test_awr_and_cloning_take_gymnasiums_tuples_of_masks(tmp_path):
    def choose(observation):
        return np.array([3 - observation["stock"], 7 + int(observation["day"][0]) % 2])

    data = collect(tmp_path, shop_with_two_orders(), choose, 3, record_infos=True)
    with small_awr(shop_with_two_orders, action_masks=True, prefill_dataset=data) as awr:
        awr.run(16)
    settings = {"model": models.MLP((8,)), "n_interactions_per_epoch": 100, "batch_size": 16, "learning_rate": 0.05}
    with rl.BehaviorCloning(dataset=data, random_seed=0, **settings | OFFLINE) as cloning:
        cloning.run(100)
        assert cloning.history.latest("train", "train/cloning_loss")[1] < 0.3
        mask = fitting(1), np.array([False, True])
        assert cloning.policy(SEEN, action_mask=mask).tolist() == [2, 8]
        assert cloning.policy([SEEN] * 2, action_mask=[mask] * 2).tolist() == [[2, 8]] * 2
        assert cloning.policy([SEEN] * 2, action_mask=tuple(np.stack([x, x]) for x in mask)).tolist() == [[2, 8]] * 2


def test_a_datasets_masks_may_be_in_its_observations(tmp_path):
    data = collect(tmp_path, with_own_key(), lambda observation: 3 - observation["stock"], 2)
    with small_dqn(with_own_key, tmp_path / "run", action_masks=True, prefill_dataset=data) as dqn:
        dqn.save()
    rows = {name.rpartition("/")[2]: x for name, x in replay_of(tmp_path / "run").items()}
    is_last = rows["terminated"] | rows["truncated"]
    np.testing.assert_equal(rows[MASK], fitting(rows["stock"]) | is_last[:, None])


def test_a_logged_action_that_its_mask_forbids_is_refused(folder, tmp_path):
    shutil.copytree(folder / "data", tmp_path / "data")
    with h5py.File(tmp_path / "data/data/main_data.hdf5", "r+") as file:
        file["episode_1/actions"][2], file["episode_1/infos/action_mask"][2] = 3, [1, 0, 0, 0]
    with pytest.raises(
        UsageError, match=r"episode 1's action 3 at step 2 is forbidden by its action_mask, \[1 0 0 0\]"
    ):
        small_dqn(None, dataset=tmp_path / "data", **OFFLINE)


def test_a_record_names_an_id_that_was_registered_with_a_class(policy, tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Shop-v0", gymnasium.envs.registration.EnvSpec("Shop-v0", Shop))
    policy.record(tmp_path / "data", "Shop-v0", n_episodes=1)
    assert isinstance(minari.MinariDataset(tmp_path / "data/data").recover_environment().unwrapped, Shop)
    assert open_dataset(tmp_path / "data").environment() == ("Shop-v0", {})


def test_a_dump_with_masks_does_not_go_on_without(folder):
    shop, saved = Shop(), under("played", record_of(folder / "run")["source"])
    dump = Dump(folder / "data", PolicyAndValue(shop.observation_space, shop.action_space, BodySettings()), 8, None)
    with pytest.raises(UsageError, match="cannot hold steps with masks and without"):
        dump.start(saved, str(folder / "data"), episodes_go_on=False)


def test_an_export_shows_no_reserved_key(tmp_path):
    with small_dqn(Shop, action_masks=True, len_history_for_policy=2) as dqn:
        dqn.policy.export(tmp_path / "a.safetensors")
    with safe_open(tmp_path / "a.safetensors", "numpy") as file:
        inputs = json.loads(file.metadata()["inputs"])
        assert "__" not in str(file.metadata()) + str(file.keys())
    assert {"carry_past_action_mask", "carry_past_day"} < inputs.keys()
