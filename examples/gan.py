"""A trainer of a new kind: a GAN with two optimizers, which learns a ring of points. From the repository's root:

traxel train --config_file=examples/gan.gin --output_dir=runs/gan
"""

import gin
import jax
import jax.numpy as jnp
import numpy as np
import optax

from traxel import extend, models
from traxel.trainer import Learner, Metric, Trainer

N_NOISE = 8


def draw_ring(key, n):
    angle_key, radius_key = jax.random.split(key)
    angle = jax.random.uniform(angle_key, (n, 1), maxval=2 * jnp.pi)
    return (1 + 0.05 * jax.random.normal(radius_key, (n, 1))) * jnp.hstack([jnp.cos(angle), jnp.sin(angle)])


@gin.configurable
class GAN(Trainer):
    """Each step updates the generator and the discriminator once."""

    declared_metrics = (Metric("distance", "The sliced Wasserstein distance from real points.", mode="eval"),)

    def __init__(self, output_dir=None, *, width=64, batch_size=256, learning_rate=1e-3, **settings):
        self.batch_size, self.learning_rate = batch_size, learning_rate
        self.networks = {"generator": models.MLP((width, width, 2)), "discriminator": models.MLP((width, width, 1))}
        self.optimizers = {"generator": optax.scale_by_adam(0.5), "discriminator": optax.scale_by_adam(0.5, 0.99)}
        super().__init__(output_dir, **settings)
        self.update = self.devices.jit(self.update, donate_argnums=0)

    def init_learner(self, key):
        generator_key, discriminator_key = jax.random.split(key)
        weights = {
            "generator": self.networks["generator"].init(generator_key, jnp.zeros((1, N_NOISE))),
            "discriminator": self.networks["discriminator"].init(discriminator_key, jnp.zeros((1, 2))),
        }
        return Learner(weights, (), {name: self.optimizers[name].init(weights[name]) for name in weights})

    def train_step(self, key, clock):
        self.learner, metrics = self.update(self.learner, key, clock)
        return metrics

    def update(self, learner, key, clock):
        real_key, noise_key = jax.random.split(key)
        real, noise = self.devices.split_batch(
            (draw_ring(real_key, self.batch_size), jax.random.normal(noise_key, (self.batch_size, N_NOISE)))
        )
        weights, slots, metrics = dict(learner.weights), dict(learner.slots), {}
        judge, generate = self.networks["discriminator"].apply, self.networks["generator"].apply

        def discriminator_loss(own):
            fake = generate(weights["generator"], noise)
            return (jax.nn.softplus(-judge(own, real)) + jax.nn.softplus(judge(own, fake))).mean()

        def generator_loss(own):
            return jax.nn.softplus(-judge(weights["discriminator"], generate(own, noise))).mean()

        rate = extend.value_at(self.learning_rate, clock)
        for name, loss in [("discriminator", discriminator_loss), ("generator", generator_loss)]:
            metrics[f"{name}_loss"], gradients = jax.value_and_grad(loss)(weights[name])
            direction, slots[name] = self.optimizers[name].update(gradients, slots[name])
            weights[name] = optax.tree.add_scale(weights[name], -rate, direction)
        return Learner(weights, (), slots), metrics

    def measure(self, key):
        real_key, noise_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, (4096, N_NOISE))
        fake = np.asarray(self.networks["generator"].apply(self.learner.weights["generator"], noise))
        angles = np.linspace(0, np.pi, 16, endpoint=False)
        directions = np.array([np.cos(angles), np.sin(angles)])
        projections = [np.sort(points @ directions, axis=0) for points in (fake, np.asarray(draw_ring(real_key, 4096)))]
        counts = np.histogram2d(*fake.T, bins=64, range=[[-1.5, 1.5]] * 2)[0]
        return {"distance": np.abs(projections[0] - projections[1]).mean(), "samples": counts / max(counts.max(), 1)}
