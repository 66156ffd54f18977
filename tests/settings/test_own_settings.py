"""A subclass's own arguments are settings, with no work by its author."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import events
from tests.support.runs import files_of, record_of
from tests.support.subclasses import Shrinking
from traxel import UsageError, supervised
from traxel.settings.describe import condensed, describe
from traxel.trainer import Controlled


class Extra(Shrinking):
    def __init__(self, folder, data=None, *, api_key=None, rate=0.5, _verbose=False, **kwargs):
        self.popped = kwargs.pop("popped", None)
        super().__init__(folder, factor=rate, random_seed=0, **kwargs)


def train(folder, steps, *args, **options):
    with Extra(folder, *args, **options) as trainer:
        trainer.run_until(steps)
    return trainer


def changes(trainer):
    return [change.name for change in trainer.changes]


def test_arguments_and_defaults_are_recorded_and_a_change_is_reported(tmp_path):
    settings = train(tmp_path, 2, [1, 2], popped="yes").settings
    assert [settings[name] for name in ("data", "rate", "popped")] == [[1, 2], 0.5, "yes"]
    assert not settings.keys() & {"folder", "_verbose"}
    assert record_of(tmp_path)["settings"] == settings
    assert events.hparams(tmp_path)["rate"] == 0.5
    with pytest.raises(UsageError, match=r"rate changed from 0\.5 to 0\.25"):
        train(tmp_path, 2, [1, 2], popped="yes", rate=0.25)
    assert changes(train(tmp_path, 4, [1, 3], popped="yes")) == ["data"]


def test_a_run_with_data_and_a_secret_is_moved_and_resumed_with_no_change(tmp_path):
    given = {"data": {"x": np.arange(100_000), "y": list(range(100_000))}, "api_key": "sk-0123456789"}
    assert len(repr(train(tmp_path / "a", 2, **given).settings)) < 1000
    assert not any(b"0123456789" in content for content in files_of(tmp_path).values())
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert changes(train(tmp_path / "b", 4, **given, _verbose=True)) == []


@pytest.mark.parametrize(
    "make",
    [np.array, jnp.array, list, tuple, str, lambda items: str(items).encode(), lambda items: [np.array(items)] * 2],
)
def test_large_data_is_told_apart_by_one_short_line(make):
    items = list(range(2000))
    first, again, other = (repr(describe(condensed(make(each)))) for each in (items, items, [*items[:-1], 0]))
    assert first == again != other
    assert len(first) < 100


def test_an_argument_with_the_name_of_a_bases_is_recorded_apart(tmp_path):
    class Namesake(Shrinking):
        def __init__(self, folder, factor, n_devices=5):
            super().__init__(folder, random_seed=0)

    with Namesake(tmp_path, 3) as first:
        first.run_until(2)
    assert [first.settings[name] for name in ("Namesake.factor", "factor", "Namesake.n_devices")] == [3, 0.5, 5]
    with Namesake(tmp_path, 4) as second:
        assert changes(second) == ["Namesake.factor"]


def test_train_takes_a_class_that_calls_a_mixins_constructor_beside_its_bases():
    class Counting:
        def __init__(self):
            self.count = 0

    class Mixed(Counting, Shrinking):
        def __init__(self, **settings):
            Counting.__init__(self)
            Shrinking.__init__(self, **settings)

    assert supervised.train(None, steps=1, trainer_class=Mixed, random_seed=0).learner.weights["w"] == 32


def test_a_random_key_can_be_an_argument():
    assert "data" in Extra(None, jax.random.key(0)).settings


def test_a_checkpoint_from_before_they_were_recorded_resumes_with_no_change(tmp_path):
    class Earlier(Shrinking):
        def __init__(self, folder):
            super().__init__(folder, factor=0.25, random_seed=0)

    Earlier.__name__ = "Extra"
    with Earlier(tmp_path) as earlier:
        earlier.run_until(2)
    assert changes(train(tmp_path, 2, [1], rate=0.25)) == []


def test_an_own_setting_can_be_controlled():
    """The factor is 1 until the first evaluation, at step 2."""
    trainer = train(None, 4, rate=Controlled(0.5, lambda history: 0.5))
    assert trainer.learner.weights["w"] == 64 * 0.5**2 * 0.25**2
