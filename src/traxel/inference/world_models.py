"""Finds the world model in a run."""

from traxel.errors import UsageError
from traxel.inference.network_specs import KNOWN_NETWORKS
from traxel.inference.run_kinds import refuse_custom
from traxel.models.world.world_model import WorldModel
from traxel.settings.checks import PathLike
from traxel.trainer.checkpoints.finding import find_weights
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.reading import read_checkpoint
from traxel.trainer.named_arrays import under


def is_world_model(checkpoint: Checkpoint) -> bool:
    """Whether the run's own network is one."""
    spec = checkpoint.network_spec
    return spec["kind"] == "model" and issubclass(KNOWN_NETWORKS.get(spec["network"].get("name"), object), WorldModel)


def read_world_model(path: PathLike, step: int | str = "latest") -> Checkpoint:
    """Returns it as a supervised run's record, even if it is a component of a run of SimPLe or MBPO."""
    checkpoint = find_weights(path, step)
    refuse_custom(checkpoint, path)
    if spec := checkpoint.network_spec.get("world_model"):
        if step != "latest" or checkpoint.is_snapshot:
            raise UsageError(
                f"{checkpoint.settings['trainer']}'s world model is only in its checkpoints. "
                "Give the run, or one under checkpoints/."
            )
        checkpoint = read_checkpoint(path, with_side_files=True)
        if not (component := under("world_model", checkpoint.components)):
            raise UsageError(f"The run in {path} has not saved a world model yet. Let it train.")
        arrays = {section: under(section, component) for section in ("weights", "model_state")}
        return checkpoint.replace(**arrays, network_spec=spec)
    if not is_world_model(checkpoint):
        name = checkpoint.network_spec["network"].get("name", "network of your own")
        what = "a policy" if checkpoint.network_spec["kind"] == "policy" else f"a {name}"
        raise UsageError(f"{path} holds {what}, and no world model. Give a run that trained one on episode_inputs.")
    return checkpoint
