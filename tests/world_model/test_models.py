import numpy as np
import pytest

import traxel
from tests.support import events
from tests.support.networks import tiny_lm
from tests.support.runs import REPOSITORY, small_ppo
from tests.support.worlds import Corridor, small_simple, tiny_world_model
from traxel import UsageError, models, supervised, world_model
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
        (lambda run: episode_inputs("data", "CartPole-v1"), "either a dataset, or an env_name"),
        (lambda run: series_inputs([[1, 2], [np.nan, 1]]), "Series 1 must be"),
        (
            lambda run: train(tiny_world_model(), callbacks=SerializedModelEvaluation(context_lengths=4)),
            "do not fit the longest",
        ),
        (
            lambda run: train(models.MLPWorldModel(), episode_inputs(env_name=Corridor, n_steps=50)),
            "needs Box observations",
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
