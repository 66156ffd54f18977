"""Fits the torso of a world model to an environment, as a policy's body."""

from typing import Any

from traxel.errors import UsageError
from traxel.models import ScaledMLP
from traxel.models.world.ranges import check_spaces
from traxel.models.world.world_model import check_activations, misfit, spaces_of
from traxel.rl.spaces import Space


def suited_body(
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
