"""What a run holds: a policy, a supervised model, or the weights of a trainer of the user's own."""

from traxel.errors import UsageError
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint


def is_custom(checkpoint: Checkpoint) -> bool:
    """Whether its trainer is a direct subclass of `Trainer`, which stores no network."""
    return checkpoint.network_spec.get("kind") == "custom"


def refuse_custom(checkpoint: Checkpoint, place: object) -> None:
    if is_custom(checkpoint):
        name = checkpoint.settings["trainer"]
        raise UsageError(
            f"{place} is a run of {name}, a trainer of your own, and holds weights but no network. Make the {name} "
            "again on that folder and read its `state.weights`, or write them out with "
            "`traxel export --format=safetensors`."
        )
