import jax
import numpy as np
from scipy import stats

from traxel.rl.quick_random import neighbouring_key, quick_bits


def test_neighbouring_keys_and_counters_give_even_and_independent_draws():
    keys = jax.vmap(neighbouring_key, (None, None, 0))(jax.random.key(0), 0, np.arange(500))
    draws = np.asarray(jax.vmap(lambda key: quick_bits(key, 500))(keys) % 10)
    for first, second in [(draws[::2], draws[1::2]), (draws[:, ::2], draws[:, 1::2]), (draws[:-1, 1:], draws[1:, :-1])]:
        assert stats.chisquare(np.bincount((10 * first + second).ravel(), minlength=100)).pvalue > 0.001
