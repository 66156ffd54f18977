"""What holds for the stock world models, on observations of every kind."""

import functools
import pickle

import jax
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.support.networks import tiny_lm
from tests.support.runs import small_ppo
from tests.support.worlds import Dashboard, train_unscored
from traxel import UsageError, models, supervised, world_model
from traxel.inference.network_specs import rebuild_module, spec_of
from traxel.models.world.world_model import Steps
from traxel.trainer.named_arrays import to_named, under

MODELS = {
    "mlp": lambda: models.MLPWorldModel((16,), head_width=32),
    "ensemble": lambda: models.MLPWorldModel((16,), head_width=32, n_members=2, n_head_layers=1),
    "serialized": lambda: models.SerializedModel(tiny_lm(16, max_len=32), precision=1),
}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    inputs = world_model.episode_inputs(env_name=Dashboard, n_steps=600, window=2, batch_size=32)

    @functools.cache
    def trained(name):
        folder, model = tmp_path_factory.mktemp(name), MODELS[name]()
        if name == "mlp":  # One is enough to show that the run's scores take such observations.
            supervised.train(folder, model, inputs, lr_schedule_fn=0.01, steps=500, eval_frequency=500, random_seed=0)
        else:
            train_unscored(folder, model, inputs, 500)
        return folder

    return trained


@pytest.fixture(params=[pytest.param(name, marks=() if name == "mlp" else pytest.mark.slow) for name in MODELS])
def run(request, run_of):
    return run_of(request.param)


def test_it_predicts_every_part_of_a_nested_observation(run):
    model = traxel.load_world_model(run)
    prediction = model.predict(Dashboard.show(np.array([[3]])), [[0, 1, 1, 1]])
    seen, due = prediction.observations, Dashboard.show(np.array([[2, 3, 4, 5]]))
    assert model.observation_space == Dashboard.observation_space
    assert seen["screen"].dtype == np.uint8
    for name in ("place", "wheels"):
        np.testing.assert_array_equal(seen[name], due[name])
    np.testing.assert_array_equal(seen["gauges"][1], due["gauges"][1])
    np.testing.assert_allclose(seen["gauges"][0], due["gauges"][0], atol=4)  # Places lie 10 apart here,
    np.testing.assert_allclose(seen["screen"].astype(int), due["screen"], atol=20)  # and 50 here.
    np.testing.assert_allclose(prediction.rewards, [[0, 0, 0, 3]], atol=0.5)
    np.testing.assert_allclose(prediction.terminations, [[0, 0, 0, 1]], atol=0.2)
    with pytest.raises(UsageError, match=r"must be a dict with the keys \['gauges', 'place', 'screen', 'wheels'\]"):
        model.predict({"place": [[3]]}, [[0]])


def test_it_is_an_environment(run):
    env = traxel.load_world_model(run).as_env(Dashboard.show(np.array([2, 3])), max_episode_steps=5)
    keys = jax.random.split(jax.random.key(0), 16)
    states, first = jax.jit(jax.vmap(env.reset))(keys)
    step = jax.jit(jax.vmap(env.step))(states, np.ones(16, np.int32), keys)
    np.testing.assert_array_equal(first["gauges"][0][:, 0], 10 * first["place"])
    assert set(first["place"].tolist()) == {2, 3}
    assert np.mean(step.observation["place"] == first["place"] + 1) > 0.8


@pytest.mark.slow
def test_a_language_model_without_a_cache_imagines_the_symbols_that_it_finds_likeliest():
    model = models.SerializedModel(models.RNNLM(16, 8, 1, "gru", 0), precision=1)
    model = model.suited_to((spaces.Dict(a=spaces.Discrete(16), b=spaces.Box(0, 1, (3,))), spaces.Discrete(2)), 2)
    model, inputs, key = rebuild_module(spec_of(model, None)), model.blank_inputs(), jax.random.key(0)

    def imagined_and_scored():
        variables = jax.tree.map(lambda x: 5 * x, model.init(key, inputs))  # So that each symbol depends on the last.
        past, action = Steps(*inputs.values(), np.ones(1, int)), np.ones(1, int)
        steps = past.followed_by(action, model.imagine(variables, past, action, key, 0.0).observation)
        return model.apply(variables, {"observations": steps.observations, "actions": steps.actions})

    outputs = jax.jit(imagined_and_scored)()
    assert np.ptp(outputs["symbols"][0, 1]) > 0
    np.testing.assert_array_equal(outputs["symbols"][0, 1], outputs["logits"][0, 1].argmax(axis=-1))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ensemble", "serialized"])
def test_its_torso_starts_a_policy(run_of, name):
    """One torso takes observations, and the other steps."""
    run = run_of(name)
    with small_ppo(Dashboard, model=None, init_policy_from_world_model_output_dir=run) as trainer:
        first = to_named(trainer.state.weights["torso"])
        trainer.run(32)
        trained = to_named(trainer.state.weights["torso"])
    np.testing.assert_equal(first, under("torso", traxel.load_world_model(run).weights))
    assert any((first[name] != trained[name]).any() for name in first)


def test_a_model_of_an_image_of_bytes_does_not_fit_floats():
    image, actions = spaces.Box(0, 255, (5, 5), np.uint8), spaces.Discrete(2)
    with pytest.raises(UsageError, match=r"observes Box\(0, 255.* here they are Box\(0.0, 1.0"):
        models.PixelWorldModel().suited_to((image, actions), 2).suited_to((spaces.Box(0, 1, (5, 5)), actions), 2)


def test_an_image_space_takes_little_room_in_a_checkpoint():
    model = models.PixelWorldModel().suited_to((spaces.Box(0, 255, (84, 84, 4), np.uint8), spaces.Discrete(2)), 2)
    spec, shapes = spec_of(model, None), jax.eval_shape(model.init, jax.random.key(0), model.blank_inputs())
    assert len(pickle.dumps(spec)) < 1000
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["fitted"])) < 100
    assert rebuild_module(spec).spaces.observation.space() == spaces.Box(0, 255, (84, 84, 4), np.uint8)
