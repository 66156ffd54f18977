"""Describes stock networks as plain data, so that a checkpoint can rebuild them."""

import dataclasses
from typing import Any

from traxel.errors import UsageError
from traxel.models.adapters import as_model, instantiate
from traxel.models.contract import Model
from traxel.models.mlp import MLP

Blueprint = dict[str, Any]

STOCK_NETWORKS = {network.__name__: network for network in [MLP]}


def blueprint_of(module: Any) -> Blueprint | None:
    """Returns None for a network that needs the user's own code."""
    if type(module) not in STOCK_NETWORKS.values():
        return None
    names = [field.name for field in dataclasses.fields(module) if field.name not in ("parent", "name")]
    arguments = {name: getattr(module, name) for name in names}
    if any(callable(value) for value in arguments.values()):
        return None
    return {"network": type(module).__name__, "arguments": arguments}


def rebuild(blueprint: Blueprint | None, model: Any = None) -> Model:
    """Returns the caller's `model` if there is one, or else the stock network of the blueprint."""
    if model is not None:
        return as_model(instantiate("model", model))
    if blueprint is None:
        raise UsageError("This run trained a network of your own. Pass the same network as `model=`.")
    return as_model(STOCK_NETWORKS[blueprint["network"]](**blueprint["arguments"]))
