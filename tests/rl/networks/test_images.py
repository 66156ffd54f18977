"""The default body suits the images of a space, and a run that began with another keeps it."""

import jax
import numpy as np
import pytest
from gymnasium import spaces

import traxel
from tests.support.envs import Strict
from tests.support.runs import record_of, small_ppo
from traxel import UsageError
from traxel.models import MultiInputCNN
from traxel.rl import masks
from traxel.rl.networks.base import BodySettings
from traxel.rl.networks.kinds import PolicyAndValue, QNetwork, rebuild_network

ACTIONS = spaces.Discrete(2)
GRID = spaces.Box(0, 1, (5, 5, 2), bool)


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "history", "kernels"),
    [
        (spaces.Box(0, 1, (10, 10, 4)), 1, [(3, 3, 4, 16)]),
        (spaces.MultiBinary((7, 7, 20)), 2, [(3, 3, 40, 16)]),
        (masks.masked_space(pixels(3, 7, 7), ACTIONS), 1, [(3, 3, 3, 16)]),
        (pixels(21, 21), 3, [(3, 3, 3, 16), (3, 3, 16, 32)]),
        (spaces.Box(0, 1, (64, 64, 3)), 1, [(8, 8, 3, 32), (4, 4, 32, 64), (3, 3, 64, 64)]),
        (spaces.Dict(a=spaces.Tuple([ACTIONS, GRID]), b=pixels(8, 9)), 2, [(3, 3, 4, 16), (3, 3, 2, 16)]),
        (spaces.Dict(table=spaces.Box(0, 1, (10, 10)), stack=spaces.Box(0, 1, (4, 2, 3))), 2, []),
        (pixels(4, 128), 1, []),
    ],
)
def test_the_default_body_and_its_stored_form(space, history, kernels):
    network = QNetwork(space, ACTIONS, BodySettings(len_history_for_policy=history), dueling=False)
    spec = network.spec()
    weights, _ = jax.eval_shape(rebuild_network(spec).init, jax.random.key(0))
    assert [leaf.shape for leaf in jax.tree.leaves(weights) if leaf.ndim == 4] == kernels
    assert "export" not in spec["network"]


def test_an_image_that_is_not_there_is_refused():
    network = PolicyAndValue(spaces.Dict(view=GRID), ACTIONS, BodySettings(MultiInputCNN(("camera",))))
    with pytest.raises(UsageError, match=r"must name images among its input's parts: \{'view': \(5, 5, 2\)"):
        jax.eval_shape(network.init, jax.random.key(0))


def test_a_run_that_flattened_its_images_goes_on_so_and_so_does_one_that_starts_from_it(tmp_path):
    def make(folder, **settings):
        return small_ppo(lambda: Strict(spaces.Dict(view=GRID), ACTIONS), tmp_path / folder, **settings)

    with make("old") as trainer:
        trainer.run(16)
    for folder, settings in ("old", {}), ("warm", {"init_checkpoint": tmp_path / "old"}), ("warm", {}):
        with make(folder, model=None, **settings) as trainer:
            assert trainer.state.weights["torso"]["dense_0"]["kernel"].shape == (50, 8)
    with make("new", model=None, two_towers=False) as trainer:
        trainer.save()
    assert record_of(tmp_path / "new")["weights"]["torso/cnn_0/conv_0/kernel"].shape == (3, 3, 2, 16)
    assert traxel.load_policy(tmp_path / "new")({"view": GRID.sample()}) in ACTIONS
