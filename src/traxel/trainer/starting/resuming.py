"""What a run must refuse, say and record when it goes on from a checkpoint."""

import logging
from collections.abc import Iterator, Mapping

import jax
import jaxlib

from traxel._xla import switch
from traxel.errors import UsageError
from traxel.trainer.checkpoints import history_log
from traxel.trainer.checkpoints.format.checkpoint import Change, Checkpoint, LostRows
from traxel.trainer.named_arrays import list_some

logger = logging.getLogger(__name__)

_ROWS_OF = {"replay": "rows of the replay", "played": "rows of recorded play", history_log.NAME: "points of the curves"}


def libraries() -> str:
    """Returns what decides the rounding, beside the number of devices."""
    return f"JAX {jax.__version__} with jaxlib {jaxlib.__version__} on {jax.devices()[0].device_kind}"


def data_changes(checkpoint: Checkpoint, fingerprints: Mapping[str, str], allow_new_data: bool) -> list[Change]:
    old = checkpoint.fingerprints
    names = [name for name in fingerprints if old.get(name, fingerprints[name]) != fingerprints[name]]
    if names and not allow_new_data:
        raise UsageError(
            f"The run was saved at step {checkpoint.step} with other data, and nothing was changed: "
            f"{' and '.join(names)} differs. Give the data that it had; or choose a new output_dir, to which "
            "init_checkpoint carries weights over; or set allow_new_data=True to go on with this data. "
            "To only score the run on it, use load_model(run).evaluate."
        )
    return [Change(checkpoint.step, name, old[name][:12], fingerprints[name][:12]) for name in names]


def report_inexactness(checkpoint: Checkpoint, n_devices: int) -> None:
    if checkpoint.n_devices != n_devices:
        logger.warning(
            "The resume is inexact: rounding differs between the checkpoint's %d devices and these %d.",
            *(checkpoint.n_devices, n_devices),
        )
    elif checkpoint.is_plain_jax != switch.is_plain_jax():
        logger.warning(
            "The resume is inexact: rounding differs between the checkpoint's %s=%d and the present %d.",
            *(switch.VARIABLE, checkpoint.is_plain_jax, switch.is_plain_jax()),
        )
    elif checkpoint.libraries not in (None, libraries()):
        logger.warning(
            "The resume is inexact: rounding may differ between %s and %s.", checkpoint.libraries, libraries()
        )


def report_losses(checkpoint: Checkpoint) -> Iterator[LostRows]:
    """Says how much of each log is gone, and yields that for the record."""
    for name, segments in checkpoint.logs.items():
        if lost := [(segment, problem) for log, segment, problem in checkpoint.reading.lost_files if log == name]:
            first_row = int(checkpoint.source.get(f"{name}/first_row", 0))
            n_lost, n_saved = (
                sum(segment["end"] - max(segment["start"], first_row) for segment in some)
                for some in ([segment for segment, _ in lost], segments)
            )
            logger.warning(
                "The resume is inexact: %s of the %s %s are lost, and the run goes on from step %d with the rest.%s",
                *(f"{n_lost:,}", f"{n_saved:,}", _ROWS_OF.get(name, f"rows of {name}"), checkpoint.step),
                list_some([problem for _, problem in lost]),
            )
            yield {"step": checkpoint.step, "log": name, "n_rows": n_lost}
