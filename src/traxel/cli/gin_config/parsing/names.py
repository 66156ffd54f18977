"""Checks the names in a config. One that is unknown gets its replacement if it is Trax's, or else the nearest."""

from traxel import trax_names
from traxel.cli.gin_config import internals
from traxel.cli.gin_config.bindings import is_users_own
from traxel.errors import UsageError, suggest
from traxel.trainer import Trainer, TrainingStepCallback
from traxel.trax_names import Replacement, advice

_SELDOM_BOUND = ("traxel.trainer.Trainer", "traxel.rl.PolicyBasedTrainer", "traxel.supervised.Loop")


def resolve_configurable(name: str, parameter: str = "") -> str:
    """Returns the full name, once it has checked the parameter too, if one is given."""
    matches = internals.matching_names(name)
    if len(matches) > 1:
        raise UsageError(f"{name!r} could be any of {', '.join(sorted(matches))}. Write one of these.")
    if not matches:
        raise UsageError(_about_traxs(name, parameter) or _about_unknown(name))
    if parameter:
        _check_parameter(matches[0], parameter)
    return matches[0]


def _about_unknown(name: str) -> str:
    if (last := name.rpartition(".")[2]) in _unregistered(Trainer) | _unregistered(TrainingStepCallback):
        return f"gin knows nothing named {name!r}. Mark the class {last} @gin.configurable."
    known = [internals.short_name(full_name) for full_name in internals.full_names()]
    hint = suggest(name, known) or suggest(name.rpartition(".")[2], (k.rpartition(".")[2] for k in known))
    own = " For your own code, mark it @gin.configurable and add `import my_module` to the config."
    return f"gin knows nothing named {name!r}.{hint or own}"


def _unregistered(base: type) -> set[str]:
    """Returns the names of the user's subclasses that gin does not know."""
    kinds: list[type] = base.__subclasses__()
    own = [kind.__name__ for kind in kinds if is_users_own(f"{kind.__module__}.")]
    return {name for name in own if not internals.matching_names(name)}.union(*map(_unregistered, kinds))


def _about_traxs(name: str, parameter: str) -> str:
    """Words what the class and its parameter have become together, so that one edit fixes the line."""
    last = name.rpartition(".")[2]
    replacement = trax_names.CLASSES_AND_FUNCTIONS.get(last)
    if replacement is None:
        if not name.startswith(trax_names.MODULES):
            return ""
        kept = internals.matching_names(last)
        replacement = Replacement((last,), "") if kept else Replacement((), "Traxel has nothing like it")
    if not parameter:
        return trax_names.statement(name, advice(replacement))
    owner = replacement.names[0] if replacement.names else ""
    known = internals.parameters_of(internals.matching_names(owner)[0]) if owner else {}
    argument = trax_names.ARGUMENTS.get(f"{last}.{parameter}") or (
        Replacement((parameter,), "") if parameter in known else trax_names.ARGUMENTS.get(parameter)
    )
    without = f"drop it: {owner} replaces {last}, and has no such setting" if owner else advice(replacement)
    return trax_names.statement(f"{name}.{parameter}", advice(argument, known, owner) or without)


def _check_parameter(configurable: str, parameter: str) -> None:
    name = internals.short_name(configurable)
    if configurable.startswith("traxel.") and parameter == "output_dir":
        raise UsageError(f"{name}.output_dir cannot be bound. Use the flag --output_dir.")
    known = internals.parameters_of(configurable)
    if parameter in known or any(each.kind is each.VAR_KEYWORD for each in known.values()):
        return
    raise UsageError(about_unknown_parameter(configurable, parameter))


def about_unknown_parameter(configurable: str, parameter: str) -> str:
    name, parameters = internals.short_name(configurable), internals.parameters_of(configurable)
    known = [each.name for each in parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    is_like_traxs = not is_users_own(configurable) or internals.is_trainer(configurable)
    if is_like_traxs and (said := advice(trax_names.ARGUMENTS.get(parameter), known, name)):
        return trax_names.statement(f"{name}.{parameter}", said)
    owners = [
        f"{internals.short_name(other)}.{parameter}"
        for other in internals.full_names()
        if other.startswith("traxel.") and other not in _SELDOM_BOUND and parameter in internals.parameters_of(other)
    ]
    hint = f" Did you mean {' or '.join(owners)}?" if owners else suggest(parameter, known)
    return f"{name} has no parameter {parameter!r}.{hint or ' It has: ' + ', '.join(known) + '.'}"
