"""PPO as a whole, on probe environments whose values and best actions are known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from gymnasium import spaces

import traxel
from tests.support.compiled_envs import Probe
from tests.support.envs import Strict
from tests.support.runs import assert_identical, record_of, small_ppo
from tests.support.scripted_envs import Offering
from traxel.models import MLP
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.kinds import PolicyAndValue
from traxel.trainer import linear_decay

BODY = MLP((16,), "tanh", out_activation=True)
COINS = np.float32([[-1, 0], [1, 0]])


def matching(coin, action, step):
    return 1.0 * (action == (coin > 0))


def learn(env, folder=None, n_epochs=80, **settings):
    defaults = {
        "model": BODY,
        "n_envs": 16,
        "n_interactions_per_epoch": 128,
        "batch_size": 64,
        "n_passes": 4,
        "gamma": 0.5,
    }
    with small_ppo(
        env, folder, **defaults | {"learning_rate": linear_decay(0.02, 128 * n_epochs)} | settings
    ) as trainer:
        trainer.run_until(n_epochs=n_epochs)
    return trainer


def values(trainer, env, observations):
    network = PolicyAndValue(
        env.observation_space, env.action_space, BodySettings(BODY), two_towers=trainer.settings["two_towers"]
    )
    return network.apply(trainer.state.weights, trainer.state.learner.model_state, observations).value


def latest(trainer, tag):
    return trainer.history.get("train", tag)[-1][1]


@pytest.mark.smoke
def test_a_delayed_reward_is_discounted_and_a_termination_ends_it():
    env = Probe(lambda coin, action, step: coin * step, length=2)
    observations = np.float32([[1, 0], [1, 1], [-1, 0], [-1, 1]])
    np.testing.assert_allclose(values(learn(env), env, observations), [0.5, 1, -0.5, -1], atol=0.03)


def test_a_time_limit_bootstraps():
    env = Probe(lambda coin, action, step: coin, truncates=True)
    np.testing.assert_allclose(values(learn(env), env, COINS), [-2, 2], atol=0.05)


def test_a_shared_body_learns_both_policy_and_value(tmp_path):
    env = Probe(matching)
    trainer = learn(env, tmp_path, two_towers=False)
    assert traxel.load_policy(tmp_path)(COINS).tolist() == [0, 1]
    np.testing.assert_allclose(values(trainer, env, COINS), [1, 1], atol=0.05)
    assert {name.partition("/")[0] for name in record_of(tmp_path)["weights"]} == {"torso", "policy_head", "value_head"}


@pytest.mark.parametrize(
    ("space", "best"),
    [
        (spaces.Box(100, 200, (1,)), [[120], [170]]),
        (spaces.MultiDiscrete([3, 2], start=[4, -1]), [[6, -1], [4, 0]]),
        (spaces.MultiBinary(2), [[1, 0], [0, 1]]),
    ],
)
def test_the_best_action_is_found_in_each_space(tmp_path, space, best):
    def pay(coin, action, step):
        return -jnp.abs(action - jnp.where(coin > 0, jnp.array(best[1]), jnp.array(best[0]))).sum()

    learn(Probe(pay, space), tmp_path, normalize_rewards=True, normalize_observations=True)
    np.testing.assert_allclose(traxel.load_policy(tmp_path)(COINS), best, rtol=0.03)


def test_the_entropy_bonus_settles_on_the_softmax_of_the_rewards():
    trainer = learn(Probe(matching), entropy_weight=1.0, normalize_advantages=False)
    share = np.e / (1 + np.e)
    assert latest(trainer, "train/entropy") == pytest.approx(
        -share * np.log(share) - (1 - share) * np.log(1 - share), abs=0.03
    )


@pytest.mark.parametrize(("env_backend", "memory"), [("compiled", None), ("gymnasium", None), ("gymnasium", "lstm")])
def test_the_first_ratio_is_one_despite_clipped_actions_and_moving_statistics(env_backend, memory):
    settings = {"batch_size": 16, "n_passes": 1, "normalize_observations": True, "clip_epsilon": 1e-5, "initial_std": 3}
    with small_ppo("Pendulum-v1", env_backend=env_backend, memory=memory, **settings) as trainer:
        trainer.run(64)
    assert [value for _, value in trainer.history.get("train", "train/clip_fraction")] == [0] * 4


def test_an_extra_loss_is_descended_and_logged():
    class Decaying(traxel.rl.PPO):
        def extra_losses(self, batch):
            return {"train/decay": ((batch.weights["policy_head"]["bias"] - 1) ** 2).sum()}

    # With no reward and no features, every advantage is 0, so there is no other gradient.
    body = (lambda key, x: {"w": jnp.zeros(())}, lambda weights, x: 0 * x)
    sizes = {"n_envs": 2, "n_interactions_per_epoch": 4, "batch_size": 4, "n_passes": 1, "n_eval_episodes": 0}
    descent = {"optimizer": optax.sgd, "learning_rate": 0.25, "max_gradient_norm": None}
    with Decaying(Probe(lambda *_: 0.0), model=body, **sizes, **descent) as trainer:
        trainer.run(8)
    assert trainer.history.get("train", "train/decay") == [(4, 2), (8, 0.5)]
    assert trainer.state.weights["policy_head"]["bias"].tolist() == [0.75, 0.75]


@pytest.mark.parametrize(
    ("terms", "message"), [(1.0, "a dict"), ({"a": np.ones(2)}, "one number"), ({"train/entropy": 1.0}, "PPO's own")]
)
def test_a_bad_extra_loss_is_refused(terms, message):
    class Bad(traxel.rl.PPO):
        def extra_losses(self, batch):
            return terms

    with (
        Bad(Probe(matching), model=BODY, n_eval_episodes=0) as trainer,
        pytest.raises(traxel.UsageError, match=message),
    ):
        trainer.run(1)


@pytest.mark.parametrize("memory", [None, pytest.param("gru", marks=pytest.mark.slow)])
def test_an_extra_loss_gets_the_latest_observation_and_its_mask_apart(memory):
    class Looking(traxel.rl.PPO):
        def extra_losses(self, batch):
            raise LookupError(batch.observation.shape[1:], batch.allowed.shape[1:])

    settings = {"action_masks": True, "len_history_for_policy": 3, "memory": memory, "memory_size": memory and 2}
    sizes = {"n_envs": 1, "n_interactions_per_epoch": 8, "n_eval_episodes": 0, "model": BODY}
    with Looking(lambda: Offering("method"), **settings, **sizes) as trainer, pytest.raises(LookupError) as raised:
        trainer.run(1)
    assert raised.value.args == (trainer.observation_space.shape, (5,))


def test_target_kl_stops_the_updates_and_drops_the_one_that_went_too_far():
    settings = {"optimizer": optax.sgd, "learning_rate": 0.5, "batch_size": 128, "n_epochs": 1}
    stopped = learn(Probe(matching), target_kl=1e-7, **settings)
    assert latest(stopped, "train/n_optimizer_steps") == 1
    single = learn(Probe(matching), n_passes=1, target_kl=9, **settings)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), stopped.state.weights, single.state.weights)
    assert latest(learn(Probe(matching), target_kl=9, **settings), "train/n_optimizer_steps") == 4


def test_traxs_ways_to_give_a_rate_and_to_lift_a_limit():
    limits = ("target_kl", "value_clip", "max_gradient_norm")
    adam = functools.partial(optax.adam, learning_rate=3e-4)
    with small_ppo(optimizer=adam, **dict.fromkeys(limits, np.inf)) as ppo:
        assert [ppo.settings[name] for name in ("learning_rate", *limits)] == [3e-4, None, None, None]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_interactions_per_epoch": 1e12, "batch_size": 3}, "n_interactions_per_epoch.*1,000,000,000,000"),
        ({"n_interactions_per_epoch": 1e7, "model": MLP((10**6,))}, "n_interactions_per_epoch.*10,000,000.* GB"),
        ({"n_passes": 1e14}, "n_passes = 100,000,000,000,000 .* GB"),
        ({"n_interactions_per_epoch": 2 * 101, "batch_size": 90}, "Use a divisor, such as 101"),
    ],
)
def test_sizes_that_cannot_work_are_refused(tmp_path, settings, message):
    with pytest.raises(traxel.UsageError, match=message):
        small_ppo(output_dir=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_value_clipping_holds_the_value_near_the_old_one():
    env = Probe(lambda coin, action, step: 50.0)
    settings = {"optimizer": optax.sgd, "learning_rate": 0.02, "n_passes": 400, "n_epochs": 1}
    assert values(learn(env, value_clip=0.5, **settings), env, COINS).max() < 2
    assert values(learn(env, **settings), env, COINS).min() > 5


def test_schedules_count_environment_steps():
    schedules = {name: linear_decay(0.5, 64) for name in ("learning_rate", "clip_epsilon", "entropy_weight")}
    with small_ppo(**schedules) as trainer:
        trainer.run(64)
        spent = trainer.state.weights
        trainer.train_epoch()
        assert_identical(trainer.state.weights, spent)
    for name in schedules:
        assert trainer.history.get("train", f"training/{name}") == [
            (16, 0.375),
            (32, 0.25),
            (48, 0.125),
            (64, 0),
            (80, 0),
        ]


def test_a_convolutional_body_with_batch_norm_sees_scaled_images(tmp_path):
    class Eyes(linen.Module):
        @linen.compact
        def __call__(self, images, train):
            return linen.Conv(2, (3, 3))(
                linen.BatchNorm(use_running_average=not train, momentum=0, name="norm")(images)
            )

    space = spaces.Box(0, 255, (6, 6, 1), np.uint8)
    with small_ppo(lambda: Strict(space, spaces.Discrete(2)), tmp_path, model=Eyes) as trainer:
        trainer.run(16)
    assert record_of(tmp_path)["model_state"]["torso/batch_stats/norm/mean"] == pytest.approx([0.5], abs=0.07)
    assert traxel.load_policy(tmp_path, Eyes)(np.zeros((5, 6, 6, 1), np.uint8)).shape == (5,)


def test_train_rl_keeps_what_a_partial_has_bound():
    trainer_class = functools.partial(traxel.rl.PPO, random_seed=7, env_backend="gymnasium", n_eval_episodes=0)
    trainer = traxel.rl.train_rl(None, "CartPole-v1", trainer_class, steps=0)
    assert (trainer.random_seed, trainer.settings["env_backend"]) == (7, "gymnasium")
