"""Fits the decays of a config that Traxel wrote to the run that it is used for."""

import ast
import contextlib
import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from traxel.cli.gin_config.bindings import Binding, Config, Key, Source

_BUDGETS = [("", "traxel.supervised.train", "steps"), ("", "traxel.rl.train_rl", "steps")]
_LENGTHS = ("decay_steps", "warmup_steps")
# A decay of 100,000 steps ends with a budget of the 99,840 that whole epochs make.
_ROUNDING = 1.01


def fit_decays(config: Config, recorded: Mapping[str, str] | None, own_config: Path | None = None) -> None:
    """In a new run, a decay that ends with its config's budget follows the user's. An old run keeps its lengths.

    Args:
      config: Lengths that the user has bound in it stay as they are.
      recorded: The bindings of the run that is resumed, if one is.
      own_config: That run's `config.gin`. It is written at each start, so it may be newer than the record.
    """
    lengths = [
        binding
        for key, binding in config.in_force().items()
        if key[2] in _LENGTHS and binding.source is Source.TRAXEL and _is_count(binding.value)
    ]
    if recorded is None:
        config.amend(_following_the_budget(config, lengths))
    else:
        config.amend(_as_recorded(recorded, [binding for binding in lengths if binding.file != own_config]))


def is_part_of_budget(key: Key) -> bool:
    return key in _BUDGETS or key[2] == "n_imagined_steps"


def _following_the_budget(config: Config, lengths: list[Binding]) -> dict[Key, Any]:
    budgets = [binding for binding in config.bindings if binding.key in _BUDGETS]
    planned = [b.value for b in budgets if b.source is Source.TRAXEL and _is_count(b.value)]
    budget: Any = copy.deepcopy(budgets[-1].value) if planned else None  # gin looks up a macro when it is copied.
    if type(budget) not in (int, float):
        return {}
    # Schedules count imagined steps too.
    imagined = [b for b in config.bindings if b.key[2] == "n_imagined_steps"]
    planned = [steps + _last_count([b for b in imagined if b.source is Source.TRAXEL]) for steps in planned]
    budget += _last_count(imagined)
    if not _is_count(budget) or budget == planned[-1]:
        return {}
    spanning = {
        binding.key[:2]: binding.value
        for binding in lengths
        if binding.key[2] == "decay_steps" and any(steps <= binding.value <= _ROUNDING * steps for steps in planned)
    }
    return {b.key: int(b.value) * int(budget) // int(spanning[b.key[:2]]) for b in lengths if b.key[:2] in spanning}


def _as_recorded(recorded: Mapping[str, str], lengths: list[Binding]) -> dict[Key, Any]:
    values = {}
    for binding in lengths:
        with contextlib.suppress(KeyError, SyntaxError):  # The run had another schedule, or a macro for the length.
            values[binding.key] = ast.literal_eval(recorded[binding.name])
    return values


def _last_count(bindings: list[Binding]) -> Any:
    value = copy.deepcopy(bindings[-1].value) if bindings else 0
    return value if _is_count(value) else 0


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 1 and value % 1 == 0
