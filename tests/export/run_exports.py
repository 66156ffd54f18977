"""Runs exported functions with nothing but their own runtime. It is given a format and a folder of cases."""

import sys
from pathlib import Path

import numpy as np


def onnx(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: dict(zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True))


def savedmodel(path):
    import tensorflow as tf

    model = tf.saved_model.load(str(path))
    return lambda inputs, keep=model: model.signatures["serving_default"](**inputs)


def stablehlo(path):
    import jax

    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    return lambda inputs: exported.call(*inputs.values())


def fine_tune(path, inputs):
    """Descends once on the first float output. Returns it before and after, and which variables moved."""
    import tensorflow as tf

    model = tf.saved_model.load(str(path))
    before = {name: variable.numpy() for name, variable in model.weights.items()}

    def loss():
        outputs = model(*inputs.values())
        first = outputs.get("action_parameters", outputs.get("outputs"))
        return tf.reduce_mean(tf.where(inputs.get("action_mask", True), first - 1, 0) ** 2)

    with tf.GradientTape() as tape:
        first = loss()
    for variable, gradient in zip(
        model.trainable_variables, tape.gradient(first, model.trainable_variables), strict=True
    ):
        variable.assign_sub(0.01 * gradient)
    moved = [name for name, variable in model.weights.items() if (variable.numpy() != before[name]).any()]
    return {"losses": [first, loss()], "moved": moved}


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    # With None there, importing fails as if the package were not installed.
    sys.modules.update(dict.fromkeys(["traxel"] if name == "stablehlo" else ["traxel", "jax", "jaxlib"]))
    for path in folder.glob(f"*/exported.{name}"):
        function = globals()[name](path)
        for n in (1, 7):
            inputs = dict(np.load(path.parent / f"inputs_{n}.npz"))
            np.savez(path.parent / f"{name}_{n}.npz", **function(inputs))
        if name == "savedmodel":
            np.savez(path.parent / "tuned.npz", **fine_tune(path, inputs))
