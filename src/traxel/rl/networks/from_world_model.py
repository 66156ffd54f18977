"""Starts a policy's body from the torso of a world model."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from traxel.errors import UsageError
from traxel.inference.network_specs import NeedsModelError, rebuild_module
from traxel.inference.world_models import read_world_model
from traxel.models import SerializedPolicy
from traxel.models.adapters import instantiate
from traxel.models.world.own.model import OwnTorso
from traxel.models.world.torso import FITTED, Torso
from traxel.rl.networks.base import BodySettings, PolicyNetwork
from traxel.settings.describe import arguments_of
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.format.trax_files import holds_trax_checkpoint, read_trax_checkpoint
from traxel.trainer.checkpoints.reading import NoCheckpointError, read_checkpoint
from traxel.trainer.named_arrays import list_some, mismatches, to_named, under
from traxel.trainer.starting.warm_start import starting_from
from traxel.trainer.state import Learner

logger = logging.getLogger(__name__)

_SETTING = "init_policy_from_world_model_output_dir"
# The shapes of the weights would not show most of these.
_MUST_MATCH = ("vocab_size", "precision", "n_heads", "ff_activation", "activation_fn", "out_activation")


class ChosenBody(NamedTuple):
    """`takes_torso` is whether the policy takes anything from a world model's torso, if only the ranges."""

    settings: BodySettings
    takes_torso: bool


def with_world_models_body(
    given: BodySettings, own_runs: Sequence[Path | None], is_imagined: bool = False
) -> ChosenBody:
    """Fills in the architecture and the serializers. A run that has begun has them in its own checkpoint.

    A policy that `is_imagined` trains inside the model, and so has a use for it even with a body of its own.
    """
    path = given.init_policy_from_world_model_output_dir
    if given.freeze_world_model_towers and (path is None or given.world_model_towers == "none"):
        raise UsageError(f"freeze_world_model_towers would be ignored, since no body is copied. See {_SETTING}.")
    if path is None:
        if given.world_model_towers != BodySettings.world_model_towers:
            raise UsageError(f"world_model_towers has no effect without {_SETTING}. Set that too.")
        return ChosenBody(given, takes_torso=False)
    own = None if given.model is None else instantiate("model", given.model)
    checkpoint = _own_record(own_runs)
    if checkpoint and not checkpoint.settings[_SETTING]:
        raise UsageError(f"{_SETTING} only starts a new run, and this one began without. Choose a new output_dir.")
    towers = checkpoint.settings["world_model_towers"] if checkpoint else given.world_model_towers
    if is_imagined and own is not None and towers == "none":
        return _with_own_body(given)
    if checkpoint:
        network, window = checkpoint.network_spec["network"], checkpoint.network_spec["len_history_for_policy"]
        stored = rebuild_module(network.get("body", network))
    elif holds_trax_checkpoint(path):
        if not isinstance(own, SerializedPolicy):
            raise UsageError(f"{path} is Trax's, and does not say its architecture. Make model a SerializedPolicy.")
        return ChosenBody(given, takes_torso=True)
    else:
        stored, window = _torso_in(path)
    if not isinstance(stored, Torso):
        if is_imagined:
            return _with_own_body(given)
        raise UsageError(
            f"The world model in {path} has no torso that a policy's body could start from. Set n_imagined_steps, to "
            "train the policy inside it; or let a network of your own return 'features'."
        )
    model = stored if own is None else _completed(own, stored)
    settings = dataclasses.replace(given, model=model, len_history_for_policy=given.len_history_for_policy or window)
    return ChosenBody(settings, takes_torso=True)


def copy_world_model(learner: Learner, network: PolicyNetwork) -> Learner:
    """Every tower gets the fitted ranges, which belong to the serializers."""
    path, towers = network.settings.init_policy_from_world_model_output_dir, network.seeded_towers
    assert path is not None
    checkpoint: Checkpoint = read_trax_checkpoint(path) if holds_trax_checkpoint(path) else read_world_model(path)
    torso, ranges = under("torso", checkpoint.weights), under(f"{FITTED}/torso", checkpoint.model_state)
    if problems := mismatches(to_named(learner.weights["torso"]), torso):
        raise UsageError(
            f"The world model in {path} does not fit this policy:{list_some(problems)}\n"
            "Leave model out, to take its own."
        )
    weights = {f"{tower}/{name}": array for tower in towers for name, array in torso.items()}
    state = {f"{tower}/{FITTED}/{name}": array for tower in network.towers for name, array in ranges.items()}
    names = sorted(weights | state)
    logger.info(
        "Copied %d arrays from the world model in %s (step %d):%s",
        len(names),
        path,
        checkpoint.step,
        list_some(names, len(names)),
    )
    return starting_from(learner, weights | state)


def _own_record(own_runs: Sequence[Path | None]) -> Checkpoint | None:
    """A run that has not trained yet may still be given another world model."""
    for path in filter(None, own_runs):
        try:
            checkpoint = read_checkpoint(path)
        except NoCheckpointError:
            continue
        if not checkpoint.is_initial:
            return checkpoint if checkpoint.network_spec["kind"] == "policy" else None
    return None


def _torso_in(path: Path) -> tuple[Any, int | None]:
    """Returns it without dropout, which would make learning differ from acting, and the history that it should see."""
    try:
        world_model = rebuild_module(read_world_model(path).network_spec["network"])
    except NeedsModelError as error:
        raise UsageError(
            f"A policy cannot start from the world model in {path}, which opens only with its source. Train one that "
            "JAX can export; or load it with load_world_model(path, model), and train in its as_env."
        ) from error
    if (body := world_model.body()) is None:
        return None, None
    return body.clone(dropout=0) if "dropout" in arguments_of(body) else body, world_model.history_length


def _with_own_body(given: BodySettings) -> ChosenBody:
    if given.world_model_towers in ("policy", "value") or given.freeze_world_model_towers:
        raise UsageError(
            "world_model_towers and freeze_world_model_towers would be ignored, since no body is copied from this "
            "world model. Leave them out."
        )
    return ChosenBody(dataclasses.replace(given, world_model_towers="none"), takes_torso=False)


def _completed(own: Any, stored: Any) -> Any:
    """Takes a plain network, such as an `MLP`, for the architecture alone."""
    kind = stored.architecture or type(stored)
    if not isinstance(own, kind):
        torso = "your own network" if isinstance(stored, OwnTorso) else f"a {kind.__name__}"
        raise UsageError(
            f"The world model's torso is {torso}, and model is a {type(own).__name__}. Leave it out; or to keep it, "
            "set n_imagined_steps and world_model_towers='none'."
        )
    arguments = arguments_of(stored) | {name: value for name, value in arguments_of(own).items() if value is not None}
    if "dropout" in arguments and own.dropout == kind.dropout:
        arguments["dropout"] = stored.dropout
    for name in _MUST_MATCH:
        if arguments.get(name) != getattr(stored, name, None):
            raise UsageError(
                f"{name} is {getattr(stored, name)} in the world model, and {arguments[name]} in this policy. "
                "Make them equal."
            )
    return type(stored)(**arguments)
