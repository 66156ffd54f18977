import jax
import jax.numpy as jnp
import numpy as np
import pytest

from traxel._xla.cpu_rewrites import rewritten_for_cpu


@pytest.mark.smoke
@pytest.mark.parametrize(("n_rows", "n_inputs", "n_outputs"), [(2048, 4, 2), (2048, 7, 5), (3, 1, 9), (9, 9, 1)])
def test_a_layers_gradient_is_that_worked_out_by_hand(n_rows, n_inputs, n_outputs):
    rng = np.random.default_rng(0)
    x, kernel, pull = (
        rng.normal(size=s).astype("f4") for s in [(n_rows, n_inputs), (n_inputs, n_outputs), (n_rows, n_outputs)]
    )
    gradient = jax.grad(lambda layer: ((layer[0] @ layer[1] + layer[2][None]) * pull).sum())
    rewritten = rewritten_for_cpu(gradient, is_looped=False)
    layer = x, kernel, jnp.zeros(n_outputs)
    for found, expected in zip(jax.jit(rewritten)(layer), [pull @ kernel.T, x.T @ pull, pull.sum(axis=0)], strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert str(jax.make_jaxpr(rewritten)(layer)) != str(jax.make_jaxpr(gradient)(layer))


def test_it_gives_way_when_jit_is_off():
    with jax.disable_jit():
        assert rewritten_for_cpu(lambda x: x @ x, is_looped=True)(jnp.ones((2, 2))).tolist() == [[2, 2], [2, 2]]
