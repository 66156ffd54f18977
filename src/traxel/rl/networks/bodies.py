"""Chooses a policy's body, and the history and encoder that feed it."""

from typing import Any, NamedTuple

import numpy as np

from traxel.errors import UsageError
from traxel.models import FrameStackMLP, NatureCNN, ScaledMLP, SerializedPolicy
from traxel.models.world.ranges import check_spaces
from traxel.models.world.world_model import check_activations, misfit, spaces_of
from traxel.rl import masks
from traxel.rl.networks.distributions import Distribution
from traxel.rl.networks.features import Encoder, RawEncoder, StepEncoder
from traxel.rl.networks.memory import ObservationHistory
from traxel.rl.networks.step_memory import StepHistory
from traxel.rl.spaces import Space

_DEFAULT_SERIALIZED_WINDOW = 4
_LEAST_IMAGE_SIDE = 36  # What the default NatureCNN's kernels need.


class FittedBody(NamedTuple):
    module: Any
    history: ObservationHistory | StepHistory
    encoder: Encoder


def default_body(observation_space: Space, for_vectors: Any) -> Any:
    return NatureCNN() if _is_large_image(masks.unmasked_space(observation_space)) else for_vectors


def fit_body(module: Any, spaces: tuple[Space, Space], distribution: Distribution, settings: Any) -> FittedBody:
    """Takes `BodySettings`. The torso of a world model reads raw observations, and must know their ranges."""
    space, length, should_normalize = spaces[0], settings.len_history_for_policy, settings.normalize_observations
    if not isinstance(module, SerializedPolicy | ScaledMLP):
        history = ObservationHistory(space, length or (module.n_frames if isinstance(module, FrameStackMLP) else 1))
        return FittedBody(module, history, Encoder(space, history, should_normalize))
    has_world_model = bool(settings.init_policy_from_world_model_output_dir)
    module = _suited(module, masks.unmasked_space(space), spaces[1], should_normalize, has_world_model)
    if isinstance(module, ScaledMLP):
        history = ObservationHistory(space, length or 1)
        return FittedBody(module, history, RawEncoder(space, history))
    if masks.is_masked(space):
        raise UsageError("A SerializedPolicy cannot take action masks. Use another model, or leave action_masks out.")
    steps = StepHistory(space, distribution, module, length or _DEFAULT_SERIALIZED_WINDOW)
    return FittedBody(module, steps, StepEncoder(space, steps))


def _is_large_image(space: Space) -> bool:
    sides = sorted(space.shape or ())
    return len(sides) in (2, 3) and space.dtype == np.uint8 and sides[-2] >= _LEAST_IMAGE_SIDE


def _suited(
    module: Any, observation_space: Space, action_space: Space, should_normalize: bool, has_world_model: bool
) -> Any:
    name, spaces = type(module).__name__, check_spaces("spaces", (observation_space, action_space))
    check_activations(module)
    if should_normalize:
        raise UsageError(f"normalize_observations would be ignored: {name} scales them by its ranges. Leave it out.")
    if module.spaces is not None:
        if problem := misfit(module.spaces, spaces):
            raise UsageError(
                f"The {'world model' if has_world_model else name} {problem}. Use one of this environment."
            )
        return module
    module = module.clone(spaces=spaces)
    for kind, value_range in spaces_of(module)._asdict().items():
        if not value_range.is_bounded and (kind == "observation" or not isinstance(module, ScaledMLP)):
            raise UsageError(
                f"{value_range.space()} is unbounded, and there is no data to fit a range to. Set {name}.{kind}_range."
            )
    return module
