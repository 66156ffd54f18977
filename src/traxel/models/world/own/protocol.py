"""What a network of the user's own must do to be a world model."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.models.model import Tree
from traxel.models.world.own.network import OwnNetwork, are_alike

REQUIRED = ("change", "reward", "termination_logit")
OPTIONAL = ("log_variance", "features")
PROTOCOL = (
    "A world model of your own maps {'observations': [batch, time, n], 'actions': [batch, time, m]} to a dict of "
    "'change' [batch, time, n], 'reward' and 'termination_logit' [batch, time], and optionally 'log_variance', shaped "
    "as 'change', and 'features' [batch, time, any]. An ensemble adds an axis of members after time, but to 'features'."
)


def check_outputs(network: OwnNetwork, inputs: Tree) -> dict[str, tuple[int, ...]]:
    """Takes a batch of one, and returns the shape of each output."""
    try:
        outputs = network.output_shapes(inputs)
    except UsageError as error:
        raise UsageError(f"{error} {PROTOCOL}") from error
    if not isinstance(outputs, Mapping):
        raise UsageError(f"The model gives no dict. {PROTOCOL}")
    if not set(REQUIRED) <= set(outputs) <= {*REQUIRED, *OPTIONAL}:
        raise UsageError(f"The model gives the keys {list(outputs)}. {PROTOCOL}")
    shapes = {name: getattr(output, "shape", ()) for name, output in outputs.items()}
    *steps, n = inputs["observations"].shape
    members = shapes["change"][2:-1][:1]
    of_outcomes = [(*steps, *members), (*steps, *members, 1), (*steps,), (*steps, 1)]
    due = {
        "change": [(*steps, *members, n)],
        "log_variance": [(*steps, *members, n)],
        "reward": of_outcomes,
        "termination_logit": of_outcomes,
        "features": [(*steps, *(shapes.get("features", ())[2:3] or ["any"]))],
    }
    for name, shape in shapes.items():
        if shape not in due[name]:
            raise UsageError(
                f"For observations of shape {[*steps, n]}, the model's {name!r} must have shape {list(due[name][0])}, "
                f"but has {list(shape)}. {PROTOCOL}"
            )
    return shapes


def check_is_causal(network: OwnNetwork, inputs: Tree) -> None:
    """Compares a sequence with one that differs in its last step, and one that shares only its last observation."""
    rng = np.random.default_rng(0)
    trial: Any = jax.tree.map(lambda leaf: rng.normal(size=(3, *leaf.shape[1:])).astype(np.float32), inputs)
    for leaf in trial.values():
        leaf[1, :-1] = leaf[0, :-1]
    trial["observations"][2, -1] = trial["observations"][0, -1]
    outputs = network.probe(trial)
    for name, values in outputs.items():
        if not are_alike(values[:2, :-1]):
            raise UsageError(
                f"The model's {name!r} at one step depends on a later one, so it would learn to copy what it is to "
                "predict. Let each step see only itself and those before it."
            )
    if "features" in outputs and not are_alike(outputs["features"][::2, -1]):
        raise UsageError(
            "The model's 'features' depend on an action or on an earlier step, which a policy's body does not get. "
            "Compute them from each observation alone, or leave them out."
        )
