"""Keeps a state that is not finite out of every checkpoint."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from traxel.errors import non_finite_error
from traxel.models.model import Tree
from traxel.trainer.named_arrays import NamedArrays, leaves_by_name
from traxel.trainer.state import Learner

_RATE = "Try a lower learning rate."
_SCALE = "Look for a huge observation, reward or input."
_WORDS = {
    "weights": ("the weight", _RATE),
    "model_state": ("the model's state", _SCALE),
    "extras": ("the statistic", _SCALE),
    "slots": ("the optimizer's state", f"{_RATE} {_SCALE}"),
}


def refuse_non_finite(
    arrays: Mapping[str, NamedArrays], shapes: Learner, step: int, first_arrays: Callable[[], Mapping[str, NamedArrays]]
) -> None:
    """An array may be infinite where a new run's is, as a mask or a best loss so far is.

    Args:
      arrays: Some sections of the learner.
      shapes: The learner's. A class in its extras may name `logged_fields`: metrics that wait to be logged, such as
        the norm of a skipped gradient. They do not feed training, so they may be anything.
      step: For the message.
      first_arrays: Returns a new run's. It is called only if something is not finite.
    """
    suspects = [
        (section, name)
        for section in _WORDS
        for name, array in arrays.get(section, {}).items()
        if jnp.issubdtype(array.dtype, jnp.inexact) and not np.isfinite(array).all()
    ]
    if suspects:
        fed = leaves_by_name(jax.tree.map(_without_logged, shapes.extras, is_leaf=_has_logged))
        suspects = [(section, name) for section, name in suspects if section != "extras" or name in fed]
    first = first_arrays() if suspects else {}
    for section, name in suspects:
        array, at_first = arrays[section][name], first[section][name]
        if not (np.isfinite(array) | (array == at_first) | np.isnan(at_first)).all():
            what, fix = _WORDS[section]
            raise non_finite_error(f"{what} {name}", step, fix)


def _has_logged(node: Tree) -> bool:
    return hasattr(node, "logged_fields")


def _without_logged(node: Tree) -> Tree:
    return node._replace(**dict.fromkeys(node.logged_fields, ())) if _has_logged(node) else node
