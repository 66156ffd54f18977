"""Refuses a batch that memory cannot hold, from shapes alone."""

import jax

from traxel._xla.memory import bytes_needed
from traxel.settings.memory import check_fits_in_memory, host_memory
from traxel.supervised.data.batch import Batch
from traxel.trainer.distributed.devices import Devices


def batch_shapes(like: Batch, batch_size: int) -> Batch:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((batch_size, *leaf.shape[1:]), leaf.dtype), like)


def check_call_fits(what: str, traced: jax.stages.Traced, devices: Devices, fix: str) -> None:
    device_bytes = devices.bytes_of_each
    check_fits_in_memory(what, bytes_needed(traced, device_bytes or host_memory()), fix, device_bytes)
