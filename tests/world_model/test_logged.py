"""World models of episodes that the user has logged as arrays."""

import jax
import numpy as np
import pytest
from gymnasium import spaces

from tests.support.runs import small_ppo
from tests.support.worlds import assert_knows_the_ramps_end, logged_ramps, tiny_world_model, train_unscored
from traxel import UsageError, models, supervised, world_model
from traxel.models.world.world_model import Steps


def logged(n_elements, actions):
    observations = np.linspace(-0.1, 0.1, 21 * n_elements, dtype=np.float32).reshape(21, n_elements)
    steps = {"rewards": np.arange(20.0), "terminals": np.arange(20) % 5 == 4, "actions": actions}
    return steps | {"observations": observations[:-1], "next_observations": observations[1:]}


def test_arrays_and_their_file_give_the_logged_steps(tmp_path):
    arrays = logged(3, np.linspace(-0.5, 0.25, 20)[:, None])
    np.savez(tmp_path / "log.npz", **arrays)
    for dataset in (arrays, tmp_path / "log.npz"):
        inputs, targets, mask = world_model.episode_inputs(dataset, window=2, eval_fraction=0).train_data
        rows = np.flatnonzero(mask[:, 1])
        rows = rows[np.argsort(targets[rows, 1, 0])]
        np.testing.assert_array_equal(inputs["observations"][rows, 1], arrays["next_observations"])
        np.testing.assert_allclose(inputs["actions"][rows, 1], arrays["actions"], atol=1e-6)
        np.testing.assert_array_equal(targets[rows, 1, 1], arrays["terminals"])


def test_an_end_that_was_not_logged_teaches_its_reward_and_termination_but_no_observation(tmp_path):
    inputs = world_model.episode_inputs(logged_ramps(1), window=2, batch_size=16)
    options = {"lr_schedule_fn": 0.02, "eval_frequency": 200, "random_seed": 0}
    loop = supervised.train(tmp_path, models.MLPWorldModel((8,), head_width=8), inputs, steps=200, **options)
    assert_knows_the_ramps_end(tmp_path, 1)
    assert loop.history.latest("srl_eval", "no_change_error/context_1/horizon_1")[1] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [models.MLPWorldModel((4,)), models.PixelWorldModel((2,), 4), tiny_world_model(precision=1)]
)
def test_on_such_data_an_unchanged_observation_gives_no_end_away(model):
    image_and_action = spaces.Box(0, 255, (5, 5), np.uint8), spaces.Discrete(2)
    model = model.clone(has_terminal_observations=False).suited_to(image_and_action, 2)
    inputs, key = model.blank_inputs(2), jax.random.key(0)
    inputs["observations"][1, 1] = 200

    def logits():
        outputs, variables = model.init_with_output(key, inputs)
        past = Steps(*model.blank_inputs().values(), np.ones(1, int))
        imagined = model.imagine(variables, past, np.zeros(1, int), key, 1.0)
        return [*outputs["termination_logit"][:, 1], *imagined.termination_logit]

    unchanged, *others = jax.jit(logits)()
    np.testing.assert_allclose(others, unchanged, atol=1e-5)


def start_a_policy(folder, env, inputs):
    train_unscored(folder, models.MLPWorldModel((4,)), inputs, steps=0)
    with small_ppo(env, model=None, init_policy_from_world_model_output_dir=folder) as ppo:
        return ppo._solution.network.settings.model.spaces.action.space()


@pytest.mark.slow
def test_inferred_spaces_fit_the_environment_or_ask_for_its_name(tmp_path):
    narrow = world_model.episode_inputs(logged(3, np.linspace(-0.5, 0.25, 20)[:, None]), window=2)
    assert start_a_policy(tmp_path / "narrow", "Pendulum-v1", narrow) == spaces.Box(-0.5, 0.25)
    never_right = logged(2, np.arange(20) % 2)
    with pytest.raises(UsageError, match=r"acts in Discrete\(2\), .* give episode_inputs env_name"):
        start_a_policy(tmp_path / "bare", "MountainCar-v0", world_model.episode_inputs(never_right, window=2))
    told = world_model.episode_inputs(never_right, "MountainCar-v0", window=2)
    assert start_a_policy(tmp_path / "told", "MountainCar-v0", told) == spaces.Discrete(3)
