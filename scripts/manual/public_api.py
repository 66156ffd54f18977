"""Lists the public Python names: those that the reference shows, and that later releases keep."""

import dataclasses
import functools
import inspect

import traxel

PACKAGES = [traxel, *(getattr(traxel, name) for name in ("rl", "supervised", "world_model", "models", "trainer"))]
PACKAGES += [traxel.jaxboard, traxel.extend]

NOT_MADE_BY_USERS = ("Policy", "RLSettings", "Settings", "TrainedModel", "TrainedWorldModel")
FOR_TRAXEL_ALONE = {
    "ActorAndCritics": ["spec", "frozen_towers", "infer", "seeded_towers", "is_stock", "check_batch_fits", "unroll"],
    "Controlled": ["key"],
    "DoneOutside": ["__call__"],
    "History": ["from_dict", "to_dict"],
    "Metric": ["curve"],
    "Pipeline": ["choices"],
    "PolicyBasedTrainer": ["next_fused_call"],
    "Trainer": ["train_loop"],
    "PolicyAndValue": ["spec", "frozen_towers", "infer", "prepare", "seeded_towers"],
    "TrainedModel": ["measure"],
}


def exports_of(package):
    return {name: each for name in package.__all__ if not inspect.ismodule(each := getattr(package, name))}


@functools.cache
def paths():
    """Returns where the reference shows each thing. Of two packages that export one, `trainer` has it."""
    in_order = sorted(PACKAGES, key=lambda package: package is traxel.trainer)
    return {each: f"{package.__name__}.{name}" for package in in_order for name, each in exports_of(package).items()}


def takes_arguments(thing):
    if inspect.isclass(thing):
        return thing.__name__ not in NOT_MADE_BY_USERS and not issubclass(thing, Exception)
    return inspect.isfunction(thing)


def public_bases_of(kind):
    return [base for base in kind.__mro__[1:] if base in paths()]


def members_of(kind):
    """Returns Traxel's public methods and properties of a class, but for those that a public base has."""
    if not inspect.isclass(kind) or hasattr(kind, "bind"):  # A Flax module's methods are for Traxel alone.
        return {}
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    members = {}
    for name in sorted(set(dir(kind)) - fields - set(FOR_TRAXEL_ALONE.get(kind.__name__, ()))):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        is_own = owner.__module__.startswith("traxel") and not any(name in dir(base) for base in public_bases_of(kind))
        if is_own and (name == "__call__" or not name.startswith("_")):
            member = inspect.getattr_static(kind, name)
            if isinstance(member, property | functools.cached_property) or inspect.isfunction(member):
                members[name] = member
    return members
