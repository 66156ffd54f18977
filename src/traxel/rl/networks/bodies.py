"""Chooses a policy's body, and the history and encoder that feed it."""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.spaces import Box, MultiBinary

from traxel.errors import UsageError
from traxel.inference.network_specs import rebuild_module
from traxel.models import MLP, FrameStackMLP, MultiInputCNN, NatureCNN
from traxel.models.images import layout_of
from traxel.models.names import names_of
from traxel.models.nature_cnn import LEAST_LARGE_SIDE, cnn_for
from traxel.models.world.ranges import as_spaces
from traxel.models.world.torso import Torso, check_activations, spaces_of
from traxel.models.world.world_model import OF_THE_SAME_SPACES, misfit
from traxel.rl import masks
from traxel.rl.networks.distributions import Distribution
from traxel.rl.networks.features import Encoder, RawEncoder, StepEncoder
from traxel.rl.networks.memory import ObservationHistory
from traxel.rl.networks.step_memory import StepHistory
from traxel.rl.spaces import Space, map_space
from traxel.trainer.checkpoints.finding import find_weights

_LEAST_SIDE_WITH_CHANNELS = 5
_LEAST_SIDE_OF_GREY = 8
_FORMER_BODY_OF_DQN = MLP((64, 64), out_activation=True, kernel_init="fan_in_uniform")


class FittedBody(NamedTuple):
    module: Any
    history: ObservationHistory | StepHistory
    encoder: Encoder


def default_body(observation_space: Space, for_vectors: Any) -> Any:
    space = masks.unmasked_space(observation_space)
    if _is_screen(space):
        return NatureCNN()
    if _is_image(space):
        return cnn_for(space.shape or ())
    images = image_names(space)
    return MultiInputCNN(images) if images else for_vectors


def image_names(observation_space: Space) -> tuple[str, ...]:
    """Returns the path of each image in the space. That of a space which is itself one is empty."""
    flags = map_space(lambda leaf: _is_screen(leaf) or _is_image(leaf), masks.unmasked_space(observation_space))
    return tuple(itertools.compress(names_of(flags), jax.tree.leaves(flags)))


def former_default(observation_space: Space, own_runs: Sequence[Path | None], init_checkpoint: Path | None) -> Any:
    """Returns the MLP of the run that goes on, or of the one that it starts from, if that was once the default."""
    if _is_screen(masks.unmasked_space(observation_space)):
        return None
    for place in filter(None, [*own_runs, init_checkpoint]):
        with contextlib.suppress(UsageError, OSError):  # The trainer reports it when it opens the place.
            checkpoint = find_weights(place)
            if place is init_checkpoint or not checkpoint.is_initial or checkpoint.settings.get("init_checkpoint"):
                network = checkpoint.network_spec["network"] if checkpoint.network_spec["kind"] == "policy" else {}
                if (body := network.get("body", network)).get("name") != "MLP":
                    return None
                mlp = rebuild_module(body)
                return mlp if image_names(observation_space) or mlp == _FORMER_BODY_OF_DQN else None
    return None


def fit_body(module: Any, spaces: tuple[Space, Space], distribution: Distribution, settings: Any) -> FittedBody:
    """Takes `BodySettings`. The torso of a world model reads raw observations, and must know their ranges."""
    space, length, should_normalize = spaces[0], settings.len_history_for_policy, settings.normalize_observations
    if not isinstance(module, Torso):
        history = ObservationHistory(space, length or (module.n_frames if isinstance(module, FrameStackMLP) else 1))
        return FittedBody(module, history, Encoder(space, history, should_normalize))
    has_world_model = bool(settings.init_policy_from_world_model_output_dir)
    module = _suited(module, masks.unmasked_space(space), spaces[1], should_normalize, has_world_model)
    length = length or module.history_length
    if not module.reads_actions:
        history = ObservationHistory(space, length)
        return FittedBody(module, history, RawEncoder(space, history))
    if masks.is_masked(space):
        raise UsageError("A SerializedPolicy cannot take action masks. Use another model, or leave action_masks out.")
    steps = StepHistory(space, distribution, module, length)
    return FittedBody(module, steps, StepEncoder(space, steps))


def _is_screen(space: Space) -> bool:
    sides = sorted(space.shape or ())
    return len(sides) in (2, 3) and space.dtype == np.uint8 and sides[-2] >= LEAST_LARGE_SIDE


def _is_image(space: Space) -> bool:
    """A matrix is most often a table or a stack of vectors, unless it holds bytes."""
    shape = space.shape or ()
    if len(shape) == 2:
        return isinstance(space, Box) and space.dtype == np.uint8 and min(shape) >= _LEAST_SIDE_OF_GREY
    return (
        isinstance(space, Box | MultiBinary)
        and len(shape) == 3
        and min(layout_of(shape)[0]) >= _LEAST_SIDE_WITH_CHANNELS
    )


def _suited(
    module: Any, observation_space: Space, action_space: Space, should_normalize: bool, has_world_model: bool
) -> Any:
    name, spaces = type(module).__name__, as_spaces(observation_space, action_space, module.takes_image)
    check_activations(module)
    if should_normalize:
        raise UsageError(f"normalize_observations would be ignored: {name} scales them by its ranges. Leave it out.")
    if module.spaces is not None:
        if problem := misfit(module.spaces, spaces):
            raise UsageError(f"The {'world model' if has_world_model else name} {problem}. {OF_THE_SAME_SPACES}")
        return module
    module = module.clone(spaces=spaces)
    for kind, value_range in spaces_of(module)._asdict().items():
        if not value_range.is_bounded and (kind == "observation" or module.reads_actions):
            raise UsageError(
                f"{value_range.space()} is unbounded, and there is no data to fit a range to. Set {name}.{kind}_range."
            )
    return module
