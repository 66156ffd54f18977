"""Refuses a batch that memory cannot hold, from shapes alone."""

import jax

from traxel.settings.memory import check_fits_in_memory, host_memory
from traxel.supervised.data.batch import Batch
from traxel.trainer.distributed.devices import Devices


def batch_shapes(like: Batch, batch_size: int) -> Batch:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((batch_size, *leaf.shape[1:]), leaf.dtype), like)


def check_call_fits(what: str, traced: jax.stages.Traced, devices: Devices, fix: str) -> None:
    """Only if all the call's values together would not fit is the compiler asked what it needs."""
    device_bytes = devices.bytes_of_each
    values = (variable.aval for equation in traced.jaxpr.eqns for variable in equation.outvars)
    n_bytes = sum(value.size * value.dtype.itemsize for value in values if hasattr(value, "dtype"))
    if n_bytes > (device_bytes or host_memory()):
        needs = traced.lower().compile().memory_analysis()
        check_fits_in_memory(what, needs.argument_size_in_bytes + needs.temp_size_in_bytes, fix, device_bytes)
