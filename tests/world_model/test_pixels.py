import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.support.runs import small_ppo
from traxel import UsageError, models, rl, supervised, world_model
from traxel.models.world import frames
from traxel.models.world.pixels import default_world_model
from traxel.models.world.ranges import as_range
from traxel.models.world.world_model import Steps
from traxel.trainer.named_arrays import to_named, under

LAST = 22
SCENE = np.random.default_rng(0).integers(251, size=(3, 5, LAST + 1), dtype=np.uint8)
SCENE[:, 3:] = 0
PAINT = np.array([250, 130, 70], np.uint8)


class Slide(rl.CompiledEnv):
    """A bar slides below a still scene, and action 1 turns it round. An edge ends the episode; the right one pays 2.

    One frame does not tell which way it goes, and a gauge counts the turns.
    """

    observation_space = spaces.Dict(camera=spaces.Box(0, 255, (3, 5, 23), np.uint8), turns=spaces.Box(0, 30, (1,)))
    action_space, max_episode_steps = spaces.Discrete(2), 30

    @staticmethod
    def show(place, n_turns):
        _, rows, columns = np.indices(SCENE.shape)
        is_bar = (rows >= 3) & (columns == place)
        return {"camera": jnp.where(is_bar, PAINT[:, None, None], SCENE), "turns": jnp.full(1, 1.0 * n_turns)}

    def reset(self, key):
        place = jax.random.randint(key, (), 1, LAST)
        return (place, jnp.int32(0)), self.show(place, 0)

    def step(self, state, action, key):
        n_turns = state[1] + action
        place = state[0] + 1 - 2 * (n_turns % 2)
        return rl.EnvStep((place, n_turns), self.show(place, n_turns), 2.0 * (place == LAST), place % LAST == 0)


def stack(observations):
    return jax.tree.map(lambda *steps: np.stack(steps)[None], *observations)


def train_on_slide(folder, steps):
    inputs = world_model.episode_inputs(env_name=Slide, n_steps=2000, window=3, batch_size=8)
    rate = traxel.trainer.linear_decay(0.01, 700)
    options = {"lr_schedule_fn": rate, "max_gradient_norm": 1, "eval_frequency": 700, "random_seed": 0}
    supervised.train(folder, models.PixelWorldModel((32,), 32, n_levels=4), inputs, steps=steps, **options)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_on_slide(tmp_path_factory.mktemp("slide"), steps=700)


@pytest.mark.slow
def test_its_frames_stay_exact_when_it_is_fed_its_own(run):
    places, turns = [12, 11, 12, *range(13, LAST + 1)], [0, 1, 2] + [2] * 10
    context = stack([Slide.show(10, 0), Slide.show(11, 0)])
    prediction = traxel.load_world_model(run).predict(context, [[0, 0, 1, 1] + [0] * 10])
    due = stack(map(Slide.show, places, turns))
    np.testing.assert_array_equal(prediction.observations["camera"], due["camera"], strict=True)
    np.testing.assert_allclose(prediction.observations["turns"], due["turns"], atol=0.7)
    np.testing.assert_allclose(prediction.rewards, [[0] * 12 + [2]], atol=0.6)
    np.testing.assert_allclose(prediction.terminations, [[0] * 12 + [1]], atol=0.3)


@pytest.mark.slow
def test_its_encoder_starts_a_policy_that_sees_as_many_frames(tmp_path_factory, tmp_path):
    # At so high a rate, a long training may leave the encoder's last ReLUs dead.
    run = train_on_slide(tmp_path_factory.mktemp("brief"), steps=1)
    with small_ppo(Slide, tmp_path, model=None, init_policy_from_world_model_output_dir=run) as ppo:
        first = to_named(ppo.state.weights["torso"])
        ppo.run(32)
    model, policy = traxel.load_world_model(run), traxel.load_policy(tmp_path)
    np.testing.assert_equal(first, under("torso", model.weights))
    assert policy.model_state["torso/fitted/range_0"].tolist() == [0, 250]
    assert (policy.weights["torso/conv_0_0/kernel"] != first["conv_0_0/kernel"]).any()
    assert policy.settings["len_history_for_policy"] == 2


@pytest.mark.slow
def test_it_exports(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = traxel.load_world_model(run)
    model.export(tmp_path / "model.onnx")
    observations = stack([Slide.show(place, 0) for place in (20, 21, LAST)])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    arrays = [np.zeros((1, 3), np.int32), observations["camera"], observations["turns"]]
    outputs = session.run(None, {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)})
    (rewards,) = (x for x, each in zip(outputs, session.get_outputs(), strict=True) if each.name.endswith("reward"))
    np.testing.assert_allclose(rewards, [[0, 0, 2]], atol=0.6)


@pytest.mark.parametrize("shape", [(10, 5), (5, 23, 3), (3, 43, 7), (4, 84, 84)])
def test_patches_hold_each_pixel_once(shape):
    layout, images = frames.Layout.of(shape), np.arange(1, 1 + 2 * np.prod(shape)).reshape(2, *shape)
    patches = np.asarray(jax.jit(layout.to_patches)(images))
    side = {(10, 5): 1, (5, 23, 3): 2, (3, 43, 7): 3, (4, 84, 84): 4}[shape]
    corner = images[0, :, :side, :side] if shape[0] < 5 else images[0, :side, :side]
    assert sorted(patches[0, 0, 0]) == sorted(corner.ravel())
    np.testing.assert_array_equal(jax.jit(layout.from_patches)(patches), images)


@pytest.mark.parametrize(("dtype", "unit"), [(np.uint8, 1), (np.float32, 1 / 8)])
def test_a_pixel_keeps_its_value_or_takes_the_commonest_of_its_new_level(dtype, unit):
    leaf, before = as_range(spaces.Box(0, 255, (5, 5), dtype)), np.zeros((1, 5, 5))
    before[0, 4, :2] = 3, 90  # Levels 0, 30, 60 and 90.
    after = before.copy()
    after[0, 0, :3] = 55, 64, 64
    before, after = ((unit * x).astype(dtype) for x in (before, after))
    value_range = frames.fit_range(leaf, before, after)
    values = frames.fit_values(leaf, before, after, value_range, 4)
    assert (values / unit).tolist() == [[0, 30, 64, 90]]
    outputs = np.zeros((1, 5, 5, 5), np.float32)
    outputs[0, 1, 2, 2] = 10
    expected = before.copy()
    expected[0, 1, 2] = 64 * unit
    followed = jax.jit(frames.NextFrame(leaf, value_range, values).follow)(outputs, before, None, 0)
    np.testing.assert_array_equal(followed, expected, strict=True)


@pytest.mark.parametrize(
    ("space", "is_default"),
    [
        (spaces.Box(0, 1, (10, 5)), False),
        (spaces.Box(0, 255, (84, 84), np.uint8), True),
        (spaces.Box(-np.inf, np.inf, (4, 30, 47)), True),
        (spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary((6, 6, 2)), spaces.Box(0, 1, (9, 9, 3))]), True),
    ],
)
def test_it_imagines_values_of_any_image_space(space, is_default):
    model = models.PixelWorldModel().suited_to((space, spaces.Box(-1, 1, (2,))), 3)
    inputs, key = model.blank_inputs(2), jax.random.key(0)

    def imagine():
        past = Steps(inputs["observations"], inputs["actions"], jnp.array([1, 3]))
        return model.imagine(model.init(key, inputs), past, inputs["actions"][:, 0], key, 1.0).observation

    forms = (jax.tree.map(lambda x: (x.shape, x.dtype), x) for x in (jax.eval_shape(imagine), as_range(space).blank(2)))
    assert next(forms) == next(forms)
    assert isinstance(default_world_model(space), models.PixelWorldModel) == is_default


def test_it_refuses_observations_without_an_image():
    with pytest.raises(UsageError, match=r"needs an image of at least 5x5, .* has none. Use MLPWorldModel"):
        supervised.train(None, models.PixelWorldModel(), world_model.sine_inputs(10), steps=0)
    with pytest.raises(UsageError, match="n_levels is 257, and may be at most 256"):
        models.PixelWorldModel(n_levels=257)
