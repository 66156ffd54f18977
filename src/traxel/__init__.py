"""Traxel: supervised and reinforcement learning on JAX, from gin configs or plain Python."""

from typing import TYPE_CHECKING

from traxel._lazy import lazy_exports
from traxel._version import __version__ as __version__
from traxel.errors import RunError, TraxelError, UsageError

if TYPE_CHECKING:
    from traxel import extend, jaxboard, models, rl, supervised, trainer, world_model
    from traxel.groups.from_python import train_group
    from traxel.results.comparison import compare_runs
    from traxel.results.curves import load_history
    from traxel.results.inspection import inspect_run
    from traxel.results.plotting import plot_runs
    from traxel.rl.policy import load_policy
    from traxel.studies.from_python import tune
    from traxel.supervised.trained.from_trax import load_trax_checkpoint
    from traxel.supervised.trained.model import load_model
    from traxel.world_model.loading import load_world_model

__all__ = [
    "RunError",
    "TraxelError",
    "UsageError",
    "compare_runs",
    "extend",
    "inspect_run",
    "jaxboard",
    "load_history",
    "load_model",
    "load_policy",
    "load_trax_checkpoint",
    "load_world_model",
    "models",
    "plot_runs",
    "rl",
    "supervised",
    "train_group",
    "trainer",
    "tune",
    "world_model",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "compare_runs": "results.comparison",
        "extend": "extend",
        "inspect_run": "results.inspection",
        "jaxboard": "jaxboard",
        "load_history": "results.curves",
        "load_model": "supervised.trained.model",
        "load_policy": "rl.policy",
        "load_trax_checkpoint": "supervised.trained.from_trax",
        "load_world_model": "world_model.loading",
        "models": "models",
        "plot_runs": "results.plotting",
        "rl": "rl",
        "supervised": "supervised",
        "train_group": "groups.from_python",
        "trainer": "trainer",
        "tune": "studies.from_python",
        "world_model": "world_model",
    },
)


def __dir__() -> list[str]:
    return __all__
