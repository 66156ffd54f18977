"""The world model that a run imagines in: read from its folder once, and from then on from the run's checkpoint."""

from pathlib import Path

import jax

from traxel.inference.network_specs import rebuild_module
from traxel.inference.world_models import read_world_model
from traxel.models.adapters import as_model
from traxel.models.world.world_model import WorldModel
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.named_arrays import to_named
from traxel.trainer.starting.restoring import restore_component
from traxel.trainer.state import Learner

COMPONENT = "given_world_model"
"""Its name among a checkpoint's components, and in its network spec."""


class GivenModel:
    """`saved` is the checkpoint that the run goes on from, if there is one.

    Attributes:
      spec: What rebuilds the `module`.
      shapes: Those of its weights and its state.
    """

    def __init__(self, path: Path, saved: Checkpoint | None) -> None:
        self._path = path
        self.spec = (saved.network_spec.get(COMPONENT) if saved else None) or read_world_model(path).network_spec
        self.module: WorldModel = rebuild_module(self.spec["network"])
        weights, state = jax.eval_shape(lambda: as_model(self.module).init(jax.random.key(0), self.spec["example"]))
        self.shapes = Learner(weights, state, ())

    def read(self) -> Learner:
        """Returns the weights and the state that its folder holds now."""
        checkpoint = read_world_model(self._path)
        arrays = to_named({COMPONENT: Learner(checkpoint.weights, checkpoint.model_state, ())})
        return self.restore(checkpoint.replace(components=arrays))

    def restore(self, checkpoint: Checkpoint) -> Learner:
        return restore_component(checkpoint, COMPONENT, self.shapes)
