import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.support import events
from tests.support.networks import tiny_lm
from tests.support.runs import REPOSITORY, small_ppo
from tests.support.worlds import Corridor, small_simple, tiny_world_model, train_unscored
from traxel import UsageError, models, rl, supervised, world_model
from traxel.world_model import SerializedModelEvaluation, episode_inputs, series_inputs, world_model_loss


def test_a_model_predicts_observations_rewards_and_ends_beyond_its_window(corridor_run):
    prediction = traxel.load_world_model(corridor_run).predict([[2, 1]], [[0, 0, 1, 1, 0, 1, 1, 1]])
    assert prediction.observations.tolist() == [[1, 2, 3, 2, 3, 4, 5]]
    np.testing.assert_allclose(prediction.rewards, [[0] * 6 + [3]], atol=0.3)
    np.testing.assert_allclose(prediction.terminations, [[0] * 6 + [1]], atol=0.1)


def test_srl_eval_logs_errors_and_pictures(corridor_run):
    errors = {tag: points[0][1] for tag, points in events.scalars(corridor_run / "srl_eval").items()}
    assert errors["pred_error/context_2/horizon_3"] == 0 < errors["no_change_error/context_2/horizon_1"] < 1
    assert errors["pred_error/context_0/horizon_1"] > 0
    assert events.read(corridor_run / "srl_eval").Images("trajectories/context_2")[0].step == 400


def test_errors_are_means_over_the_mask_from_the_current_weights():
    model = models.TimeSeriesModel(tiny_lm(4), low=0, high=4, precision=1)
    task = supervised.TrainTask(series_inputs([[0.5, 1.5]], eval_fraction=0, window=2).train_data, world_model_loss)
    held_out = series_inputs([[0.5, 2.5, 3.5], [1.5, 2.5]], eval_fraction=0).train_data
    callback = SerializedModelEvaluation(
        eval_at=[9], eval_task=supervised.EvalTask(held_out, [world_model_loss]), horizon_lengths=(1, 2), temperature=0
    )
    with supervised.Loop(model, task, callbacks=callback) as loop:
        loop.update_weights_and_state({"head/kernel": np.zeros((16, 4)), "head/bias": np.eye(4)[2]})  # It says 2.5.
        errors = {tag: value for tag, value in callback.evaluate().items() if "error" in tag}
    assert errors == {
        "pred_error/context_1/horizon_1": 1 / 3,
        "pred_error/context_1/horizon_2": 1,
        "no_change_error/context_1/horizon_1": (4 + 1 + 1) / 3,
        "no_change_error/context_1/horizon_2": 9,
    }


def test_a_prediction_error_can_choose_the_best_checkpoint(tmp_path):
    model, tag = models.TimeSeriesModel(tiny_lm(4), low=0, high=4, precision=1), "pred_error/context_1/horizon_1"
    data = series_inputs([[0.5, 1.5]], eval_fraction=0, window=2).train_data
    task = supervised.TrainTask(data, world_model_loss, learning_rate=1e-9)
    callback = SerializedModelEvaluation(
        eval_at=1, eval_task=supervised.EvalTask(data, [world_model_loss]), temperature=0
    )
    with supervised.Loop(model, task, None, tmp_path, callbacks=callback, checkpoint_lowest=tag) as loop:
        for guess in (3, 1, 2):  # Only the second is the truth's bin.
            loop.update_weights_and_state({"head/kernel": np.zeros((16, 4)), "head/bias": np.eye(4)[guess]})
            loop.run(1)
    assert loop.best_checkpoints["lowest"] == {"metric": f"srl_eval/{tag}", "value": 0, "step": 2}
    assert events.scalars(tmp_path)["Overview/prediction_error/model"] == events.scalars(tmp_path / "srl_eval")[tag]


def test_the_model_is_an_environment_with_its_heads_or_with_rules(corridor_run):
    model = traxel.load_world_model(corridor_run)
    env = model.as_env([4], max_episode_steps=1, reward_fn=lambda before, after: after - before)
    with small_ppo(env, learning_rate=0.05, n_eval_episodes=2) as ppo:
        ppo.run(160)
    assert ppo.history.latest("eval", "eval/raw_reward_mean/temperature_0.0")[1] == 1


@pytest.mark.slow
def test_an_mlp_model_learns_from_a_recorded_dataset_and_seeds_an_mlp_policy(tmp_path):
    with small_ppo(
        "Pendulum-v1", trajectory_dump_dir=tmp_path / "data", n_interactions_per_epoch=2000, batch_size=2000
    ) as player:
        player.run(2000)
    inputs, callback = episode_inputs(tmp_path / "data", window=2), SerializedModelEvaluation(horizon_lengths=3)
    options = {"loss_fn": world_model_loss, "lr_schedule_fn": 0.01, "eval_frequency": 600, "random_seed": 0}
    history = supervised.train(
        tmp_path / "wm", models.MLPWorldModel((32,)), inputs, steps=600, callbacks=callback, **options
    ).history
    error, no_change = (
        history.latest("srl_eval", f"{name}_error/context_1/horizon_3")[1] for name in ("pred", "no_change")
    )
    assert error < no_change / 10
    with small_ppo("Pendulum-v1", model=None, init_policy_from_world_model_output_dir=tmp_path / "wm") as ppo:
        copied = ppo.state.weights["value_torso"]["dense_0"]["kernel"]
    np.testing.assert_array_equal(copied, traxel.load_world_model(tmp_path / "wm").weights["torso/dense_0/kernel"])


class Stray(rl.CompiledEnv):
    """Its first element goes 3, 3.5, 4, 4.5, though its space ends at 1. The other 24 stay at 0."""

    observation_space, action_space, max_episode_steps = spaces.Box(-1, 1, (25,)), spaces.Discrete(2), 3

    def reset(self, key):
        start = jnp.zeros(25).at[0].set(3)
        return start, start

    def step(self, state, action, key):
        state = state.at[0].add(0.5)
        return rl.EnvStep(state, state, 0.0, False)


@pytest.mark.slow
def test_a_range_follows_data_that_leaves_the_space_unless_the_user_chose_it(tmp_path):
    inputs = episode_inputs(env_name=Stray, n_steps=30, window=2, batch_size=16)
    train_unscored(tmp_path, models.MLPWorldModel((8,), head_width=8), inputs, steps=200)
    prediction = traxel.load_world_model(tmp_path).predict([[3 * np.eye(25)[0]]], [[0, 1, 0]])
    np.testing.assert_allclose(prediction.observations[0, :, 0], [3.5, 4, 4.5], atol=0.1)
    with pytest.raises(UsageError, match=r"In element 0, 100.0% .* range of -2 to 2: they reach from 3 to 4.5"):
        train(models.MLPWorldModel(observation_range=(-2, 2)), inputs)


def test_symbols_span_the_data_on_each_side_where_it_leaves_the_space():
    observations = np.float32([[0, -0.5, 3], [0.5, 4.5, 13]])
    model = tiny_world_model(precision=1).suited_to((spaces.Box(-1, 1, (3,)), spaces.Discrete(2)), 2)
    inputs = {"observations": observations[None], "actions": np.zeros((1, 2), np.int32)}
    state = jax.eval_shape(model.init, jax.random.key(0), inputs)
    fitted = model.fitted_state(state, observations, np.zeros(1), np.zeros(1), observations)["fitted"]
    symbols, _ = model.body().apply({"fitted": fitted["torso"]}, *inputs.values(), method="symbols")
    # Eight bins each: from -1 to 1, from -1 to 5, and from 2 to 14.
    assert symbols.tolist() == [[[4, 0, 0], [6, 7, 7]]]


def test_parts_of_an_only_episode_are_held_out():
    inputs = series_inputs([np.arange(101)], eval_fraction=0.2, window=2)
    training, held_out = (
        data[0]["observations"][data[2].all(axis=1)] for data in (inputs.train_data, inputs.eval_data)
    )
    assert len(held_out) == 20
    assert sorted([*training.tolist(), *held_out.tolist()]) == [[step, step + 1] for step in range(100)]
    for seed in range(4):
        lopsided = series_inputs([np.arange(101), np.arange(3)], window=2, seed=seed)
        assert lopsided.train_data[2].all(axis=1).sum() >= 82
    endless = episode_inputs(env_name=type("Endless", (Stray,), {"max_episode_steps": None}), n_steps=100, window=2)
    assert endless.eval_data[2].all(axis=1).sum() == 10


def test_traxs_world_model_gives_its_logits():
    folder = REPOSITORY / "tests" / "supervised" / "trax_runs" / "loop_world_model"
    io, model = np.load(folder / "io.npz"), models.TimeSeriesModel(tiny_lm(8), low=-1, high=1)
    outputs = traxel.load_trax_checkpoint(folder, model)(io["obs"])
    np.testing.assert_allclose(outputs["logits"], io["logits"], atol=1e-4, rtol=0)
    np.testing.assert_array_equal(outputs["symbols"], io["target_symbols"])
    np.testing.assert_allclose(outputs["weights"] * io["mask"][..., None], io["weights"])


def train(model, inputs=None, **options):
    inputs = inputs or world_model.sine_inputs(10, window=2)
    return supervised.train(None, model, inputs, **{"loss_fn": world_model_loss, "steps": 0} | options)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda run: episode_inputs(), "needs a dataset or an env_name"),
        (lambda run: episode_inputs("data", n_steps=5), "n_steps would be ignored"),
        (lambda run: series_inputs([range(50)], eval_fraction=1), "eval_fraction=1.0, none of the data is left"),
        (lambda run: episode_inputs(env_name=Corridor, n_steps=1e15), "n_steps=1,000,000,000,000,000 takes"),
        (lambda run: series_inputs([[1, 2], [np.nan, 1]]), "Series 1 must be"),
        (
            lambda run: train(tiny_world_model(), callbacks=SerializedModelEvaluation(context_lengths=4)),
            "do not fit the longest",
        ),
        (lambda run: train(tiny_world_model(), supervised.digits), "Train it on episode_inputs"),
        (lambda run: train(models.TimeSeriesModel(tiny_lm(4))), "of the observed values lie outside"),
        (lambda run: train(models.MLPWorldModel(activation_fn=abs)), "must be one of elu"),
        (lambda run: small_simple(done_fn=lambda before, after: after > 1), r"done_fn must .* shape \(2, 4\)"),
        (lambda run: traxel.load_world_model(run).predict([[6]], [[0]]), r"must lie in Discrete\(5, start=1\)"),
        (lambda run: traxel.load_world_model(run).predict([[1, 2]], [[0]]), "2 or more actions"),
    ],
)
def test_misuse_is_refused(corridor_run, use, message):
    with pytest.raises(UsageError, match=message):
        use(corridor_run)
