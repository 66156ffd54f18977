"""Finds the world model in a run."""

from traxel.errors import UsageError
from traxel.inference.network_specs import STOCK_NETWORKS
from traxel.models.world.world_model import WorldModel
from traxel.settings.checks import PathLike
from traxel.trainer.checkpoints.finding import find_weights
from traxel.trainer.checkpoints.format.encoding import Record
from traxel.trainer.checkpoints.reading import read_checkpoint
from traxel.trainer.named_arrays import under


def read_world_model(path: PathLike, step: int | str = "latest") -> Record:
    """Returns it as a supervised run's record, even if it is the one that SimPLe keeps among its slots."""
    record = find_weights(path, step)
    if blueprint := record["blueprint"].get("world_model"):
        if step != "latest" or record.get("is_snapshot"):
            raise UsageError(
                "SimPLe's world model is only in its checkpoints. Give the run, or one under checkpoints/."
            )
        record = read_checkpoint(path, with_side_files=True)
        record |= {section: under(f"world_model/{section}", record["slots"]) for section in ("weights", "model_state")}
        return record | {"blueprint": blueprint}
    name = record["blueprint"]["network"].get("name", "network of your own")
    if record["blueprint"]["kind"] != "model" or not issubclass(STOCK_NETWORKS.get(name, object), WorldModel):
        what = "a policy" if record["blueprint"]["kind"] == "policy" else f"a {name}"
        raise UsageError(f"{path} holds {what}, and no world model. Give a run of SerializedModel or MLPWorldModel.")
    return record
