"""Every public name and argument is described, in `help` and in the reference."""

import inspect
import pydoc
import re

import pytest

from scripts.manual import public_api
from tests.support.runs import run_python
from traxel import extend, rl
from traxel.settings.documentation import Argument, documentation_of, documented

PUBLIC = {path: thing for thing, path in public_api.paths().items() if hasattr(thing, "__qualname__")}
PUBLIC |= {
    f"{path}.{name}": member for path, kind in PUBLIC.items() for name, member in public_api.members_of(kind).items()
}
CALLED = {path: thing for path, thing in PUBLIC.items() if public_api.takes_arguments(thing)}


def test_every_public_name_has_a_summary():
    assert len(PUBLIC) > 250
    assert [path for path, thing in PUBLIC.items() if not thing.__doc__] == []


def test_help_describes_every_public_argument():
    """It reads what `help` prints, by the signature, and so does not depend on how a docstring was put together."""
    missing, n_arguments = [], 0
    for path, thing in CALLED.items():
        text = pydoc.plain(pydoc.render_doc(thing)) if inspect.isfunction(thing) else inspect.getdoc(thing)
        of_flax = {"parent", "name"} if hasattr(thing, "bind") else set()
        for name in inspect.signature(thing).parameters.keys() - {"self"} - of_flax:
            n_arguments += 1
            if not re.search(rf"^ +\**{name}( \(.*\))?:\s+\S+ \S", text, re.MULTILINE):
                missing.append(f"{path}({name})")
    assert n_arguments > 1000
    assert sorted(missing) == []


def test_every_public_argument_has_a_type_and_a_sentence():
    arguments = [(path, argument) for path, thing in CALLED.items() for argument in documentation_of(thing)[1]]
    assert [
        f"{path}({each.name})" for path, each in arguments if each.type in ("", "Any") or "Union" in each.type
    ] == []
    assert [f"{path}({each.name})" for path, each in arguments if not each.description.endswith(".")] == []


@pytest.mark.parametrize(
    ("trainer", "entry"),
    [
        (rl.PPO, "PPO(train_env, eval_env=None, output_dir=None, **settings)"),
        (rl.PPO, "gamma (float, default 0.99): The discount factor."),
        (rl.PPO, "train_env (str | Callable | Env | None): The environment:"),
        (rl.PPO, "optimizer (Optax optimizer, default adam):"),
        (rl.DQN, "batch_size (int, default 64): The transitions in one update."),
        (rl.DQN, "learning_rate (float | schedule | None, default None): The learning rate. None means 0.001."),
        (rl.SAC, "Checkpoints: should_save_checkpoints (bool, default True):"),
    ],
)
def test_help_gives_a_setting_its_type_default_and_sentence(trainer, entry):
    assert entry in " ".join(pydoc.plain(pydoc.render_doc(trainer)).replace("\n |", " ").split())


def test_a_description_comes_from_the_docstring_then_its_groups_then_other_sources():
    @documented("\nArgs:\n  size: Third.\n  gamma: Third.\n  batch_size: Third.\n")
    @extend.flat_settings
    def function(size: int, *, spec: extend.ReplaySpec):
        """Does it.

        Args:
          batch_size (rows): First.
        """

    text, arguments = documentation_of(function)
    group = "The replay buffer that a `ReplayAlgorithm` asks for."
    assert text == "Does it."
    assert arguments[0] == Argument("size", "int", None, "Third.")
    assert arguments[1][:2] + arguments[1][3:] == ("batch_size", "rows", "First.", group)
    assert arguments[2][:3] == ("gamma", "float", "0.99")
    assert arguments[2].description.startswith("The discount factor")


def test_the_generated_pages_are_what_the_code_offers():
    """If this fails, run `python -m tests.support.reference`."""
    # In a process of its own, where gin knows only Traxel's names.
    assert run_python("from tests.support import reference; print(reference.outdated())") == "[]"
