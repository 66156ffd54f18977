"""What a world model's run does by default, and what it says of the model."""

import io

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import traxel
from tests.support import events
from traxel import UsageError, models, rl, supervised, world_model
from traxel.models.world.ranges import as_range
from traxel.world_model import SerializedModelEvaluation, episode_inputs, pictures
from traxel.world_model.error_table import ErrorTable, HorizonError

RED, PALE_BLUE = (214, 39, 40), (220, 233, 245)


class Fading(rl.CompiledEnv):
    """In each of 5 steps a lamp's bytes fall by 40, and a clock gains 1."""

    observation_space = spaces.Dict(clock=spaces.Box(0, 5, (1,)), lamp=spaces.Box(0, 255, (1, 3), np.uint8))
    action_space, max_episode_steps = spaces.Discrete(2), 5

    def reset(self, key):
        return jnp.int32(0), self.show(0)

    def step(self, time, action, key):
        return rl.EnvStep(time + 1, self.show(time + 1), 0.0, False)

    def show(self, time):
        return {"clock": jnp.full(1, time, jnp.float32), "lamp": jnp.full((1, 3), 250 - 40 * time, jnp.uint8)}


@pytest.fixture(scope="module")
def inputs():
    return episode_inputs(env_name=Fading, n_steps=50, window=2, batch_size=8)


def train(folder, inputs, steps=2, model=None, **settings):
    model = model or models.MLPWorldModel((4,), head_width=4)
    return supervised.train(folder, model, inputs, steps=steps, random_seed=0, **settings)


@pytest.fixture(scope="module")
def loop(inputs, tmp_path_factory):
    return train(tmp_path_factory.mktemp("fading"), inputs)


def test_the_data_gives_the_loss_its_parts_and_srl_eval(loop):
    assert loop.tasks[0].loss_fn is world_model.world_model_loss
    parts = ["loss", "observation_loss", "reward_loss", "termination_loss"]
    assert sorted(loop.history.metrics_for_mode("eval")) == [f"metrics/{part}" for part in parts]
    logged = events.scalars(loop.output_dir / "srl_eval")
    assert {("srl_eval", tag) for tag in logged} <= {metric.curve for metric in loop.list_metrics()}
    for horizon in (1, 3, 5):  # The episodes do not reach 10.
        tag = f"no_change_error/context_1/horizon_{horizon}"
        assert logged[f"{tag}/clock"] == [(2, horizon**2)]
        assert logged[f"{tag}/lamp"] == [(2, (40 * horizon) ** 2)]
        assert logged[tag] == [(2, (horizon**2 + 3 * (40 * horizon) ** 2) / 4)]
    (picture,) = events.read(loop.output_dir / "srl_eval").Images("trajectories/context_1")
    assert RED in {colour for _, colour in Image.open(io.BytesIO(picture.encoded_image_string)).getcolors(1 << 16)}


def test_a_loaded_model_gives_the_errors_of_training_and_of_other_weights(loop, inputs):
    model = traxel.load_world_model(loop.output_dir)
    assert ErrorTable.last_in(loop.history) == (2, model.prediction_errors(inputs))
    still = model.with_weights({name: np.zeros_like(array) for name, array in model.weights.items()})
    errors = still.prediction_errors(inputs.train_data, horizon_lengths=2, context_lengths=(1, 3))
    assert [(row.context, row.error, row.ratio) for row in errors if row.part == "lamp"] == [(1, 6400, 1), (3, 6400, 1)]


def test_a_loaded_model_refuses_data_that_cannot_measure_it(loop, inputs):
    model = traxel.load_world_model(loop.output_dir)
    with pytest.raises(UsageError, match="horizon of 6 do not fit the longest held-out episode, of 6"):
        model.prediction_errors(inputs, horizon_lengths=6)
    with pytest.raises(UsageError, match="does not fit the data"):
        model.prediction_errors(world_model.sine_inputs(10))
    with pytest.raises(UsageError, match="eval_fraction above 0"):
        model.prediction_errors(world_model.sine_inputs(10, eval_fraction=0))


def test_a_users_srl_eval_replaces_the_default_one_and_the_loss_is_no_change(inputs, tmp_path):
    train(tmp_path, inputs, loss_fn=world_model.world_model_loss)
    loop = train(tmp_path, inputs, steps=3, callbacks=SerializedModelEvaluation(horizon_lengths=2))
    assert [change.name for change in loop.changes] == ["callbacks"]
    step, errors = ErrorTable.last_in(loop.history)
    assert (step, {row.horizon for row in errors}) == (3, {2})
    assert traxel.load_world_model(tmp_path).prediction_errors(inputs) == errors


@pytest.mark.slow
def test_an_ensembles_disagreement_is_logged_at_each_horizon(inputs, tmp_path):
    history = train(tmp_path, inputs, model=models.MLPWorldModel((4,), head_width=4, n_members=2)).history
    start = {name: np.asarray(value)[None, None] for name, value in Fading().show(0).items()}
    actions = inputs.eval_data.episodes.actions[None, 1:6]  # One episode is held out, and only its start reaches 5.
    last = traxel.load_world_model(tmp_path).predict(start, actions).disagreements[0, -1]
    assert history.latest("srl_eval", "disagreement/context_1/horizon_5")[1] == pytest.approx(last)
    assert last > 0


def test_the_table_leaves_out_what_there_is_none_of():
    rows = [HorizonError(1, 10, "", 1.0, 3.0), HorizonError(1, 2, "", 0.5, 0.0), HorizonError(0, 2, "", 7.0)]
    assert str(ErrorTable(rows)).splitlines() == [
        "context  horizon  error  no change  ratio",
        "0        2        7",
        "1        2        0.5    0          inf",
        "1        10       1      3          0.3333",
    ]


def draw(space, true, predicted):
    return pictures.draw_trajectories(pictures.Trajectories(true, predicted), as_range(space))


@pytest.fixture
def labels(monkeypatch):
    written, write = [], pictures.ImageDraw.ImageDraw.text

    def note(pen, place, text, *arguments, **options):
        written.append(text)
        write(pen, place, text, *arguments, **options)

    monkeypatch.setattr(pictures.ImageDraw.ImageDraw, "text", note)
    return written


def test_curves_have_names_ticks_a_legend_and_a_shaded_context(labels):
    space = spaces.Dict(gear=spaces.Discrete(3), speed=spaces.Box(-np.inf, np.inf, (2,)))
    true = {"gear": np.zeros((1, 6), int), "speed": np.linspace(0, 44, 12).reshape(1, 6, 2)}
    predicted = {"gear": np.zeros((1, 3), int), "speed": np.array([[[1, np.nan], [2, np.inf], [3, np.nan]]])}
    picture = draw(space, true, predicted)[2 * 18 :]  # Below the legend.
    assert {"gear", "speed[0]", "speed[1]", "true", "predicted", "-2", "3", "20", "40"} <= set(labels)
    shaded, red = (np.flatnonzero((picture == colour).all(axis=2).any(axis=0)) for colour in (PALE_BLUE, RED))
    assert shaded.min() < red.min() < shaded.max() < red.max()


@pytest.mark.parametrize("shape", [(10, 5), (10, 5, 3), (3, 10, 5)])
def test_frames_are_enlarged_with_the_prediction_below_the_truth(labels, shape):
    true, predicted = np.zeros((1, 2, *shape), np.uint8), np.zeros((1, 1, *shape), np.uint8)
    true[0, 1], predicted[0, 0] = 10, 5
    picture = draw(spaces.Box(0, 255, shape, np.uint8), true, predicted)
    rows, columns = np.nonzero((picture[3 * 18 :] == 128).all(axis=2) & (np.arange(picture.shape[1]) > 70)[None])
    assert (len(rows), np.ptp(rows) + 1, np.ptp(columns) + 1) == (80 * 40, 80, 40)
    assert (picture[3 * 18 : 3 * 18 + 80, columns.min() : columns.max() + 1] == 255).all()
    assert {"true", "predicted", "0", "1"} <= set(labels)
