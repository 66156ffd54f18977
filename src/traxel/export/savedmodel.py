"""A TensorFlow SavedModel whose weights are variables, so that it can be trained further."""

import logging
import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from traxel.errors import import_extra, summarize
from traxel.export.exportable import Exportable
from traxel.export.tracing import any_batch, export_for_every_platform, with_symbolic_batch

logger = logging.getLogger(__name__)

ENTRIES = ("saved_model.pb", "fingerprint.pb", "variables/variables.*")


def write(exportable: Exportable, path: Path) -> None:
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Or it takes all of the GPU's memory from JAX.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    tf = import_extra("tensorflow", "tensorflow", "Writing a SavedModel")
    from jax.experimental import jax2tf

    function = any_batch(exportable.function, exportable.weights, exportable.examples)
    exported = export_for_every_platform(function, exportable.weights, with_symbolic_batch(exportable.examples))
    has_gradient = _is_differentiable(exported)

    def convert(floats: bool) -> Any:
        def some_outputs(weights: Any, inputs: Any) -> Any:
            return {name: x for name, x in function(weights, inputs).items() if _is_float(x) == floats}

        return jax2tf.convert(
            some_outputs,
            polymorphic_shapes=[None, "batch, ..."],
            with_gradient=floats and has_gradient,
            native_serialization_platforms=exported.platforms,
        )

    variables = {
        name: tf.Variable(array, trainable=has_gradient and _is_float(array), name=name or None)
        for name, array in exportable.weights.items()
    }
    specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype, name) for name, x in exportable.examples.items()]

    @tf.function(input_signature=specs, autograph=False)
    def infer(*inputs: Any) -> Any:
        named = dict(zip(exportable.examples, inputs, strict=True))
        # TensorFlow would give an integer output a gradient of the wrong batch size, so those are kept apart.
        outputs = convert(floats=True)(variables, named)
        if len(outputs) < len(exportable.output_names):
            outputs |= convert(floats=False)(*tf.nest.map_structure(tf.stop_gradient, (variables, named)))
        return outputs

    # These attributes are those of TensorFlow Hub's reusable models. A tf.Module would not save them.
    model = tf.train.Checkpoint()
    model.weights, model.variables = variables, list(variables.values())
    model.trainable_variables = [variable for variable in variables.values() if variable.trainable]
    model.__call__ = infer
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=has_gradient)
    tf.saved_model.save(model, str(path), signatures=infer.get_concrete_function(), options=options)


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def _is_differentiable(exported: Any) -> bool:
    try:
        exported.vjp()
    except Exception as error:
        logger.info("The SavedModel has no trainable variables, since JAX finds no gradient (%s).", summarize(error))
        return False
    return True
