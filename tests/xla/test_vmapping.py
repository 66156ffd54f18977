import jax
import jax.numpy as jnp
import numpy as np
import pytest

from traxel._xla.vmapping import SharedProgram, Trace


def grow(rate, limit=20.0, n_steps=3, operation=jnp.multiply):
    def function(x):
        def step(total, _):
            return jax.lax.cond(total > 5, lambda: total, lambda: jax.nn.relu(operation(total, rate))), None

        total, _ = jax.lax.scan(step, x, length=n_steps)
        return {"doubled": jax.lax.while_loop(lambda y: y < limit, lambda y: 2 * y, total), "rate": rate}

    return Trace(function, [np.float32(1)])


@pytest.mark.smoke
def test_numbers_inside_loops_and_branches_vary_by_the_run():
    traces = [grow(2.0), grow(3.0), grow(3.0, limit=100.0)]
    assert len({trace.outline for trace in traces}) == 1
    program, starts = SharedProgram.of(traces), [[np.float32(1)]] * 3
    function = jax.jit(program.function(traces[0]))
    # 1, 2, 4, 8, then doubled to 32; 1, 3, 9, then doubled to 36 or 144.
    assert jax.tree.map(float, function(program.numbers(traces), starts)) == [[32, 2], [36, 3], [144, 3]]
    later = [grow(6.0, limit=50.0)] * 3
    assert SharedProgram.of(later, program.varying) == program != SharedProgram.of(later)
    assert jax.tree.map(float, function(program.numbers(later), starts)) == [[96, 6]] * 3


@pytest.mark.smoke
def test_shapes_operations_and_tables_tell_programs_apart():
    def looking_up(table):
        return Trace(lambda index: jnp.asarray(table)[index], [np.int32(0)])

    def scattering(number):
        return Trace(lambda x: x.at[0].apply(lambda y: y + number), [jnp.zeros(2)])

    traces = [grow(2.0), grow(2.0, n_steps=4), grow(2.0, operation=jnp.add), *map(looking_up, np.eye(2))]
    traces += map(scattering, [1.0, 2.0])
    assert len({trace.outline for trace in traces}) == len(traces)
