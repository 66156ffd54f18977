"""Checks the names in a config, and suggests the nearest for one that is unknown."""

from typing import Any

import gin

from traxel.cli.gin_config import internals
from traxel.errors import UsageError, suggest
from traxel.trax_names import trax_hint


def resolve_configurable(name: str) -> str:
    """Returns the full name."""
    matches = internals.matching_names(name)
    if len(matches) > 1:
        raise UsageError(f"{name!r} could be any of {', '.join(sorted(matches))}. Write one of these.")
    if not matches:
        known = [internals.short_name(full_name) for full_name in internals.full_names()]
        hint = suggest(name, known) or suggest(name.rpartition(".")[2], (k.rpartition(".")[2] for k in known))
        hint = trax_hint(name) or hint
        raise UsageError(
            f"gin knows nothing named {name!r}."
            f"{hint or ' For your own code, mark it @gin.configurable and add `import my_module` to the config.'}"
        )
    return matches[0]


def check_parameter(configurable: str, parameter: str) -> None:
    name = internals.short_name(configurable)
    if configurable.startswith("traxel.") and parameter == "output_dir":
        raise UsageError(f"{name}.output_dir cannot be bound. Use the flag --output_dir.")
    known = internals.parameters_of(configurable)
    if parameter in known or any(each.kind is each.VAR_KEYWORD for each in known.values()):
        return
    owners = [
        f"{internals.short_name(other)}.{parameter}"
        for other in internals.full_names()
        if other.startswith("traxel.") and parameter in internals.parameters_of(other)
    ]
    hint = f" Did you mean {' or '.join(owners)}?" if owners else suggest(parameter, known)
    hint += trax_hint(parameter)
    raise UsageError(f"{name} has no parameter {parameter!r}.{hint or ' It has: ' + ', '.join(known) + '.'}")


class CheckedReferences(gin.config.ParserDelegate):
    """Makes gin's parser refuse an unknown @reference in Traxel's words."""

    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Any:
        resolve_configurable(scoped_selector.rpartition("/")[2])
        return super().configurable_reference(scoped_selector, evaluate)
