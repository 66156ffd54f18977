"""Times one summary writer. For each line that names a job, it prints how many scalars it wrote, and its readings."""

import functools
import itertools
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import workloads

N_SCALARS = 20_000
TAGS = [f"train/metric_{index}" for index in range(20)]


class Jaxboard:
    def __init__(self, folder):
        from traxel import jaxboard

        self.writer = jaxboard.SummaryWriter(folder)
        self.scalar, self.floats, self.device_arrays = self.writer.scalar, self.writer.scalars, self.writer.scalars


class TensorboardX:
    """At its best: a queue that never fills, checksums in C, and one transfer for all of a step's values."""

    def __init__(self, folder):
        import crc32c  # noqa: F401
        import tensorboardX

        self.writer = tensorboardX.SummaryWriter(folder, max_queue=N_SCALARS + 10)
        self.scalar = self.writer.add_scalar

    def floats(self, values, step):
        """`add_scalars` would make a run of each tag."""
        for tag, value in values.items():
            self.scalar(tag, value, step)

    def device_arrays(self, values, step):
        self.floats(jax.device_get(values), step)


def seconds_to_finish(library):
    start = time.perf_counter()
    library.writer.flush()
    library.writer.close()  # Only this waits for tensorboardX's queue.
    return time.perf_counter() - start


def scalars_per_second(library, n_per_call):
    values, start = dict.fromkeys(TAGS, 0.5), time.perf_counter()
    if n_per_call == 1:
        for step in range(N_SCALARS):
            library.scalar(TAGS[0], 0.5, step)
    else:
        for step in range(N_SCALARS // len(TAGS)):
            library.floats(values, step)
    return N_SCALARS / (time.perf_counter() - start + seconds_to_finish(library))


class Training:
    """The `mlp` workload as a hand-written loop, whose step donates its state and returns 20 numbers."""

    def __init__(self):
        inputs, labels = (array[:8192] for array in workloads.labeled_data("mlp"))
        size = workloads.SUPERVISED["mlp"]["batch_size"]
        self.batches = jax.device_put([(inputs[at : at + size], labels[at : at + size]) for at in range(0, 8192, size)])
        rng, widths = np.random.default_rng(0), (inputs.shape[1], *workloads.MLP_WIDTHS)
        shapes = itertools.pairwise(widths)
        weights = [(rng.normal(0, shape[0] ** -0.5, shape), np.zeros(shape[1])) for shape in shapes]
        weights = jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), weights)
        optimizer = optax.adam(workloads.LEARNING_RATE)
        self.start = weights, optimizer.init(weights)

        def loss_of(weights, inputs, labels):
            for kernel, bias in weights[:-1]:
                inputs = jax.nn.relu(inputs @ kernel + bias)
            losses = optax.softmax_cross_entropy_with_integer_labels(inputs @ weights[-1][0] + weights[-1][1], labels)
            return losses.mean(), losses

        @functools.partial(jax.jit, donate_argnums=0)
        def update(state, batch):
            gradients, losses = jax.grad(loss_of, has_aux=True)(state[0], *batch)
            updates, slots = optimizer.update(gradients, state[1])
            # Numbers that cost next to nothing, so that they do not lengthen the step and flatter the share.
            return (optax.apply_updates(state[0], updates), slots), dict(zip(TAGS, losses, strict=False))

        self.update = update

    def seconds(self, steps, log, period):
        state = jax.block_until_ready(jax.tree.map(jnp.copy, self.start))
        start = time.perf_counter()
        for step in steps:
            state, metrics = self.update(state, self.batches[step % len(self.batches)])
            if step % period == 0:
                log(metrics, step)
        jax.block_until_ready(state)
        return time.perf_counter() - start

    def step_times(self, library, period, n_steps, n_blocks):
        """Returns the seconds of a step without and with logging. Short blocks take turns, so that drift cancels."""
        logs, totals = [lambda metrics, step: None, library.device_arrays], np.zeros(2)
        for block in range(n_blocks):
            steps = range(block * n_steps, (block + 1) * n_steps)
            for which in (1, 0) if block % 2 else (0, 1):
                totals[which] += self.seconds(steps, logs[which], period)
        totals[1] += seconds_to_finish(library)
        return totals / (n_steps * n_blocks)


def main():
    open_library, training = {"jaxboard": Jaxboard, "tensorboardX": TensorboardX}[sys.argv[1]], Training()
    jobs = {
        "scalar": lambda library: [scalars_per_second(library, 1)],
        "dict": lambda library: [scalars_per_second(library, len(TAGS))],
        "every-100": lambda library: training.step_times(library, 100, 100, 10),
        "every-step": lambda library: training.step_times(library, 1, 200, 1),
    }
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as folder:
            readings = jobs[line.strip()](open_library(folder))
            n_written = sum(path.read_bytes().count(b"train/metric_") for path in Path(folder).iterdir())
        print(n_written, *readings, flush=True)


if __name__ == "__main__":
    main()
