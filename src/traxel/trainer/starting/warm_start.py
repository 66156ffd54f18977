"""Starts a new run from another's weights."""

import collections
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from traxel.errors import UsageError, suggest
from traxel.models.model import Tree
from traxel.models.names import Place, covered, covers, places_of, starts_with
from traxel.models.world.world_model import FITTED
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.named_arrays import NamedArrays, from_named, list_some, mismatches, named_views
from traxel.trainer.starting.pretrained import ArrayMapping, is_safetensors, read_pretrained
from traxel.trainer.starting.restoring import upgraded
from traxel.trainer.state import Learner

logger = logging.getLogger(__name__)

_VALUE_PARTS = ("value_head", "value_torso", "value_scale")


def warm_start(
    learner: Learner, path: Path, prefixes: Mapping[str, str] | None, mapping: ArrayMapping | None
) -> Learner:
    """Copies weights and model state by name: all of them, or those of the layers that the prefixes name."""
    weights, state = named_views(learner.weights), named_views(learner.model_state)
    checkpoint = read_pretrained(path, mapping, weights, state)
    stored_state = upgraded(learner.model_state, checkpoint.model_state)
    stored, fresh = checkpoint.weights | stored_state, weights | state
    there, here = places_of(checkpoint.weights, stored_state), places_of(weights, state)
    if prefixes is None:
        copied, wanted = stored, fresh
        if _only_one_has_a_value(checkpoint, weights):
            copied, wanted = (
                {name: x for name, x in arrays.items() if _top(name) not in _VALUE_PARTS} for arrays in (stored, fresh)
            )
        fix = _fix_for_whole(wanted, copied)
    elif any(pattern.startswith("!") for pattern in prefixes):
        _check_patterns_match(prefixes, there | here)
        copied = {name: stored[name] for name in covered(list(prefixes), there)}
        wanted = {name: fresh[name] for name in covered(list(prefixes), here)}
        if not copied:
            raise UsageError(f"init_prefixes leaves out every array of init_checkpoint {path}. Leave out fewer.")
        fix = "Leave those out of init_prefixes too, with '!name'."
    else:
        pairs = [pair for old, new in prefixes.items() for pair in _pairs(old, new, there, here, path)]
        copied = upgraded(learner.model_state, {new: stored[old] for old, new in pairs})
        needed = {*copied, *_state_of_copied_layers(copied, weights, covered(list(prefixes.values()), here), here)}
        wanted = {name: array for name, array in fresh.items() if name in needed}
        fix = "Narrow init_prefixes, or rename with a dict: {'name in the checkpoint': 'name here'}."
    if problems := mismatches(wanted, copied):
        if mapping or is_safetensors(path):
            fix = "Give each this model's name and layout in init_mapping, or leave it out with init_prefixes='!name'."
        raise UsageError(f"init_checkpoint {path} does not fit this model:{list_some(problems)}\n{fix}")
    left = sorted(fresh.keys() - copied.keys())
    logger.info(
        "Copied %d of %d arrays from %s%s.%s",
        *(len(copied), len(fresh), path, f" (step {checkpoint.step})" if checkpoint.step else ""),
        f" These keep their first values:{list_some(left)}" if left else "",
    )
    return starting_from(learner, copied)


def starting_from(learner: Learner, arrays: NamedArrays) -> Learner:
    """Returns a new run's learner with these weights and model state, also wherever it holds a copy of the weights.

    A target network is such a copy, and so is the point that a schedule-free optimizer pulls towards.
    """
    weights = named_views(learner.weights)
    return Learner(
        from_named(learner.weights, arrays),
        from_named(learner.model_state, arrays),
        *(from_named(tree, _for_copies(tree, weights, arrays)) for tree in (learner.slots, learner.extras)),
    )


def _for_copies(tree: Tree, weights: NamedArrays, arrays: NamedArrays) -> NamedArrays:
    """A copy is a subtree that equals the weights of its names. Zeros alone are an optimizer's moments."""
    subtrees: dict[str, NamedArrays] = collections.defaultdict(dict)
    for name, array in named_views(tree).items():
        parts = name.split("/")
        for depth in range(1, len(parts) + 1):
            if (rest := "/".join(parts[depth:])) in weights:
                subtrees["/".join(parts[:depth])][rest] = array
                break
    return {
        f"{start}/{name}".rstrip("/"): arrays[name].astype(own[name].dtype)
        for start, own in subtrees.items()
        if any(map(np.any, own.values())) and all(np.array_equal(x, weights[k].astype(x.dtype)) for k, x in own.items())
        for name in own.keys() & arrays.keys()
    }


def _state_of_copied_layers(
    copied: NamedArrays, weights: NamedArrays, named: list[str], here: dict[str, Place]
) -> list[str]:
    """Their weights are of no use without it. A world model's ranges are fitted to its own data."""
    layers = {name.rpartition("/")[0] for name in copied.keys() & weights.keys()} - {""}
    state = (name for name in named if name not in weights and FITTED not in name.split("/"))
    return [name for name in state if any(starts_with(here[name].name, layer) for layer in layers)]


def _only_one_has_a_value(checkpoint: Checkpoint, weights: NamedArrays) -> bool:
    """Then the policy is copied alone. Q values are no policy's logits, so a Q network must fit as a whole."""
    is_policy = checkpoint.network_spec.get("heads", {}).get("kind") in ("policy", "policy_and_value")
    return is_policy and len({"value_head" in map(_top, names) for names in (checkpoint.weights, weights)}) > 1


def _fix_for_whole(wanted: NamedArrays, copied: NamedArrays) -> str:
    misfits = {_top(line.partition(":")[0]) for line in mismatches(wanted, copied)}
    if misfits == {"normalizer"}:
        return "Set normalize_observations as that run did, since its network expects the same inputs."
    fitting = sorted({_top(name) for name in copied} - misfits)
    example = f", such as {fitting}" if fitting else "; a dict renames them"
    return f"Build the same model, or name the layers to copy in init_prefixes{example}."


def _check_patterns_match(patterns: Iterable[str], places: dict[str, Place]) -> None:
    for pattern in patterns:
        if not covered([bare := pattern.removeprefix("!")], places):
            tops = sorted({_top(place.name) for place in places.values()})
            raise UsageError(
                f"init_prefixes names {pattern!r}, which matches no array. "
                f"The names start with: {', '.join(tops)}.{suggest(bare, tops)}"
            )


def _pairs(old: str, new: str, there: dict[str, Place], here: dict[str, Place], path: Path) -> list[tuple[str, str]]:
    """Returns the name in the checkpoint and the name here of each array that one entry of the prefixes covers."""
    names = covered([old], there)
    if not names:
        tops = sorted({_top(place.name) for place in there.values()})
        raise UsageError(
            f"Nothing in init_checkpoint {path} matches the prefix {old!r}. "
            f"Its names start with: {', '.join(tops)}.{suggest(old, tops)}"
        )
    # State may lie in the same collection here, or in none, as when a linen layer goes to an NNX model.
    by_place = {Place(place.name): name for name, place in here.items()} | {p: name for name, p in here.items()}

    def renamed(name: str) -> str:
        if old != new and not starts_with(name, old):
            raise UsageError(f"init_prefixes cannot rename the pattern {old!r}. Rename each layer by its own name.")
        return name if old == new else f"{new}/{name[len(old) :].lstrip('/')}".strip("/")

    def name_here(name: str) -> str:
        place = there[name]
        if not covers(old, place.name) or (covers(old, name) and renamed(name) in here):
            return renamed(name)
        moved = renamed(place.name)
        return by_place.get(Place(moved, place.collection)) or by_place.get(Place(moved), moved)

    # A layer that has no such state here does not need it.
    return [(name, name_here(name)) for name in names if covers(old, name) or name_here(name) in here]


def _top(name: str) -> str:
    return name.partition("/")[0]
