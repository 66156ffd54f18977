import threading

import jax
import pytest

from traxel.trainer.tracking.timing import compiling_seconds

TRACING, COMPILING = "/jax/core/compile/jaxpr_trace_duration", "/jax/core/compile/backend_compile_duration"


def counted(*spans):
    """In a thread of its own, which has compiled nothing."""
    seconds = []

    def report():
        for span in spans:
            jax.monitoring.record_event_time_span(*span)
        seconds.append(compiling_seconds())

    (thread := threading.Thread(target=report)).start()
    thread.join()
    return seconds[0]


def test_a_span_inside_another_counts_once_and_other_threads_not_at_all():
    before = compiling_seconds()
    inner, outer = [(TRACING, 11, 12), (COMPILING, 13, 15)], (TRACING, 10, 17)
    assert counted((COMPILING, 0, 1), *inner, outer, (COMPILING, 20, 22), ("/jax/other", 30, 40)) == pytest.approx(10)
    assert compiling_seconds() == before


def test_only_the_first_call_of_a_real_function_counts():
    function, start = jax.jit(lambda x: 3 * x), compiling_seconds()
    function(1.0)
    after_first = compiling_seconds()
    function(2.0)
    assert start < after_first == compiling_seconds()
