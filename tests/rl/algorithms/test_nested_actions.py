"""Dict and Tuple actions, from training to a dataset and back."""

import jax
import minari
import numpy as np
import pytest

import traxel
from tests.support.runs import small_awr, small_dqn, small_ppo
from tests.support.shops import ORDER_AND_PRICES, shop_with_prices
from tests.support.worlds import small_simple, tiny_serialized_policy
from traxel import UsageError, models, rl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author, a link and more.

SEEN = {"stock": np.arange(4), "day": np.ones((4, 1))}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The dump is written after a resume, so half of it has been through the checkpoint."""
    folder = tmp_path_factory.mktemp("nested")
    for _ in range(2):
        with small_awr(shop_with_prices, folder / "run", trajectory_dump_dir=folder / "dump", initial_std=0.2) as awr:
            awr.run(16)
    return folder


def test_a_loaded_policy_acts_in_the_space(folder):
    policy, one = traxel.load_policy(folder / "run", seed=0), {"stock": 2, "day": [1.0]}
    np.testing.assert_allclose(np.exp(policy.weights["policy_head/log_std"]), [0.2, 0.2], 1e-6)
    assert all(policy(one, temperature) in ORDER_AND_PRICES for temperature in (0, 1, 100))
    batch = policy(SEEN)
    assert jax.tree.map(np.shape, batch) == {"order": (4,), "sale/prices": ((4, 2), (4, 1))}
    for same in (
        policy(one),
        jax.jit(policy.step)(None, one | {"day": np.ones(1)})[1],
        policy.apply({}, one)["action"],
    ):
        jax.tree.map(lambda alone, rows: np.testing.assert_allclose(alone, rows[2], 1e-6), same, batch)


def test_cloning_learns_every_part_from_a_record(folder, tmp_path):
    teacher = traxel.load_policy(folder / "run")
    # The logits of the order, the two prices, and the switch.
    fixed = {"policy_head/kernel": np.zeros((8, 7)), "policy_head/bias": [0, 0, 1, 0, -0.5, 0.75, 1]}
    teacher.with_weights(fixed).record(tmp_path / "data", shop_with_prices, n_episodes=4)
    actions = minari.MinariDataset(tmp_path / "data/data")[3].actions
    assert [part[-1].tolist() for part in jax.tree.leaves(actions)] == [2, [2, 4.5], [1]]
    settings = {"model": models.MLP((8,)), "n_interactions_per_epoch": 300, "batch_size": 16, "learning_rate": 0.01}
    with rl.BehaviorCloning(dataset=tmp_path / "data", random_seed=0, **settings) as cloning:
        cloning.run(300)
        assert cloning.action_space == ORDER_AND_PRICES
        action = cloning.policy({"stock": 2, "day": [1.0]})
    assert (action["order"], action["sale/prices"][1]) == (2, [1])
    np.testing.assert_allclose(action["sale/prices"][0], [2, 4.5], atol=0.2)


def test_a_dump_holds_the_actions_that_were_played(folder):
    dataset = minari.MinariDataset(folder / "dump/data")
    assert dataset.total_steps == 32
    for episode in dataset:
        stock, order = episode.observations["stock"], episode.actions["order"]
        assert episode.rewards.tolist() == (2 * (np.minimum(stock[:-1] + order, 3) - stock[1:]) - order).tolist()
        assert episode.actions["sale_prices"][0].shape == (len(order), 2)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (small_dqn, {}, "DQN needs Discrete actions"),
        (small_simple, {}, "A world model takes actions that are one array, and not Dict"),
        (small_ppo, {"model": tiny_serialized_policy()}, "actions that are one array, and not Dict"),
        (small_ppo, {"action_masks": True}, "action_masks is for Discrete and MultiDiscrete actions"),
    ],
)
def test_what_cannot_take_them_says_so(make, settings, message):
    def env():
        shop = shop_with_prices()
        shop.observation_space = shop.observation_space["day"]
        return shop

    with pytest.raises(UsageError, match=message):
        make(env, None, **settings)
