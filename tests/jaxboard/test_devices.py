"""Device arrays: those that are not ready, donated or sharded, and those inside compiled functions."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.jaxboard import unready
from tests.support import events
from tests.support.runs import run_python
from traxel import RunError, UsageError
from traxel.jaxboard import SummaryWriter, backlog, dispatch

pytestmark = pytest.mark.smoke


def test_no_call_waits_and_each_tag_keeps_its_order(writer, tmp_path):
    with unready.arrays(np.float32(1)) as one:
        writer.scalars({"x": one, "rate": 0.5}, 1)
        changed = np.array(2.0)
        writer.scalar("x", changed, 2)
        changed += 100
        writer.scalar("x", 3.0, 3)
        writer.scalar("other", 4.0)
        assert events.stored(tmp_path) == [("rate", 1, 0.5), ("other", 3, 4)]
    events.wait_for(lambda: len(events.stored(tmp_path)) == 5)  # With no other call.
    assert events.scalars(tmp_path)["x"] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("finish", ["flush", "close"])
def test_flush_and_close_wait(writer, tmp_path, finish):
    with unready.arrays(np.float32(1)) as one:
        writer.scalar("x", one)
        finishing = threading.Thread(target=getattr(writer, finish))
        finishing.start()
        finishing.join(0.05)
        assert finishing.is_alive()
    finishing.join()
    assert events.stored(tmp_path) == [("x", 0, 1)]


def test_a_signal_handler_may_flush_in_the_middle_of_a_write(writer, tmp_path):
    with writer._file.lock:
        with unready.arrays(np.float32(1)) as one:
            writer.scalar("x", one)
        writer.flush()
    assert events.stored(tmp_path) == [("x", 0, 1)]


def test_a_step_on_the_device_and_arrays_that_are_donated(writer, tmp_path):
    advance = jax.jit(lambda state: jax.tree.map(lambda leaf: leaf + 1, state), donate_argnums=0)
    with unready.arrays({"step": np.int32(4), "x": jnp.bfloat16(0.5)}) as state:
        for _ in range(3):
            writer.scalars({"x": state["x"], "rate": 1.0}, state["step"], every=2)
            writer.scalar("same step", 7.0)
            donated, state = state, advance(state)
            assert donated["x"].is_deleted()
    writer.flush()
    expected = {"x": [(4, 0.5), (6, 2.5)], "rate": [(4, 1), (6, 1)], "same step": [(4, 7), (5, 7), (6, 7)]}
    assert events.scalars(tmp_path) == expected


WRITES = {
    "histograms": lambda w, x, step: w.histograms({"x": x}, step, wall_time=1),
    "image": lambda w, x, step: w.image("x", x, step, wall_time=1),
    "images": lambda w, x, step: w.images("x", x, step, wall_time=1),
    "video": lambda w, x, step: w.video("x", x, step, wall_time=1),
    "pr_curve": lambda w, x, step: w.pr_curve("x", np.arange(12).reshape(2, 2, 3) % 2, x, step, wall_time=1),
}


def test_the_same_is_written_from_the_host_from_a_device_and_from_inside_jit(tmp_path):
    cube = np.random.default_rng(0).random((2, 2, 3), np.float32)

    def write(writer, cube, sound, points, step):
        for each in WRITES.values():
            each(writer, cube, step)
        writer.audio("sound", sound, step, wall_time=1)
        writer.text("text", "constant", step, wall_time=1)
        writer.embedding("points", points, step, labels=["a", "b"], images=cube)

    arguments = cube, cube[0, 0], cube[0], np.int32(3)
    with SummaryWriter(tmp_path / "host") as writer:
        write(writer, *arguments)
    with SummaryWriter(tmp_path / "device") as writer, unready.arrays(arguments) as on_device:
        write(writer, *on_device)
    with SummaryWriter(tmp_path / "jit") as writer:
        jax.jit(functools.partial(write, writer))(*arguments)
    host, device, jit = (
        (
            next(folder.glob("events.*")).read_bytes().partition(b"Event:2")[2][4:],
            next(folder.glob("*.pbtxt")).read_text(),
        )
        for folder in (tmp_path / name for name in ("host", "device", "jit"))
    )
    assert len(events.stored(tmp_path / "host")) == 7
    assert host == device == jit


@pytest.mark.parametrize("method", ["scalar", "image", "images", "video", "audio", "embedding"])
def test_a_bad_shape_is_refused_at_the_call(writer, method):
    write = functools.partial(getattr(writer, method), "the tag", step=1)
    with unready.arrays(np.ones((2, 2, 2, 2, 2), np.float32)) as array, pytest.raises(UsageError, match="'the tag'"):
        write(array)
    with pytest.raises(UsageError, match=r"'the tag'.*shape"):
        jax.eval_shape(write, array)


def test_a_deleted_array_and_a_random_key_are_refused(writer):
    deleted = jax.device_put(1.0)
    deleted.delete()
    for value in (deleted, jax.random.key(0)):
        with pytest.raises(UsageError, match="'x'"):
            writer.scalar("x", value)


@pytest.mark.parametrize("call", [SummaryWriter.flush, SummaryWriter.close, lambda w: w.scalar("y", 1.0, 1)])
def test_an_error_in_the_background_is_raised_once_and_loses_no_other_point(writer, tmp_path, call):
    with unready.arrays(np.float32([[200]])) as bright:
        writer.image("picture", bright)
        writer.scalar("x", bright)
    events.wait_for(lambda: events.stored(tmp_path))
    with pytest.raises(UsageError, match=r"'picture'.*clipped.*earlier call"):
        call(writer)
    writer.close()
    assert events.stored(tmp_path) == [("x", 0, 200)]


def test_a_computation_that_fails_is_reported(writer):
    with unready.arrays(np.float32(1), error=KeyError("lost")) as failing:
        writer.scalar("x", failing)
    with pytest.raises(RunError, match="could not write 'x'"):
        writer.flush()


@pytest.mark.parametrize("n_numbers", [100, 1000])
def test_the_caller_waits_once_too_much_is_waiting(writer, tmp_path, monkeypatch, n_numbers):
    """The smaller array fits once, and the larger not at all."""
    monkeypatch.setattr(backlog, "MOST_BYTES_WAITING", 500)
    with unready.arrays(np.ones(n_numbers, np.float32)) as array:
        if n_numbers == 100:
            writer.histogram("x", array, step=1)
        writing = threading.Thread(target=writer.histogram, args=("x", array, 30, 2))
        writing.start()
        writing.join(0.2)
        assert writing.is_alive()
    writing.join()
    writer.flush()
    assert events.stored(tmp_path)[-1][:2] == ("x", 2)


def count(writer, x, every=1):
    def body(total, step):
        writer.scalars({"total": total, "constant": 7}, step, every=every)
        return total + x, None

    return jax.lax.scan(body, x, jnp.arange(5))[0]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f))])
def test_inside_scan(writer, tmp_path, transform):
    result = transform(lambda x: count(writer, x, every=2))(1.0)
    writer.flush()
    assert result == 6
    assert events.scalars(tmp_path) == {"total": [(0, 1), (2, 3), (4, 5)], "constant": [(0, 7), (2, 7), (4, 7)]}


def test_calls_in_one_program_keep_their_order(writer, tmp_path):
    @jax.jit
    def write(matrix):
        for step in range(2**40, 2**40 + 4):
            writer.scalar("x", jnp.linalg.matrix_power(matrix, 2 ** (2**40 + 4 - step))[0, 0], step)

    write(np.eye(200, dtype=np.float32))
    writer.flush()
    assert events.stored(tmp_path) == [("x", 2**40 + index, 1) for index in range(4)]


def test_vmap_gives_each_index_a_curve_and_the_host_is_not_called_between(writer, tmp_path, monkeypatch):
    seen = []
    check_step = dispatch.check_step
    monkeypatch.setattr(dispatch, "check_step", lambda name, step: seen.append(int(step)) or check_step(name, step))
    write = jax.jit(jax.vmap(jax.vmap(lambda x, step: writer.scalar("x", x, step, every=2), (0, None))))
    for steps in ([1, 3], [2, 3], [4, 6]):
        write(np.float32([[1, 2], [3, 4]]), np.array(steps))
    writer.flush()
    assert 1 not in seen
    expected = {"x/0/0": [(2, 1), (4, 1)], "x/0/1": [(2, 2), (4, 2)], "x/1/0": [(6, 3)], "x/1/1": [(6, 4)]}
    assert events.scalars(tmp_path) == expected


def test_a_ready_array_that_a_traced_function_closes_over(writer, tmp_path):
    large = jax.device_put(np.ones(100_000, np.float32))
    jax.eval_shape(lambda: writer.histogram("x", large, step=2))
    writer.flush()
    assert events.read(tmp_path).Histograms("x")[0].histogram_value.num == 100_000


def test_errors_inside_jit_leave_the_program_running(tmp_path, messages):
    with SummaryWriter(tmp_path) as writer:
        write = jax.jit(lambda step: (writer.scalar("of jit", 1.0, step), step)[1])
        assert write(0.5) == 0.5
        with pytest.raises(UsageError, match=r"'of jit'.*whole number"):
            writer.flush()
        write(1.0)
    write(2.0)
    jax.effects_barrier()
    assert events.stored(tmp_path) == [("of jit", 1, 1)]
    assert "SummaryWriter that is closed" in messages.text


def test_a_disabled_writer_checks_shapes_and_stages_the_same_program(writer, tmp_path):
    with SummaryWriter(tmp_path / "off", enable=False) as disabled, unready.arrays(np.ones(2, np.float32)) as pair:
        disabled.histogram("x", pair)
        disabled.flush()
        with pytest.raises(UsageError, match="one number"):
            disabled.scalar("x", pair)
    with SummaryWriter(tmp_path / "off", enable=False) as disabled:
        jaxprs = [jax.make_jaxpr(functools.partial(count, each))(1.0) for each in (writer, disabled)]
    assert jaxprs[0].effects
    assert jaxprs[0].effects == jaxprs[1].effects


SEVERAL_DEVICES = """
import atexit, os, sys, warnings
import jax, numpy as np
from tests.jaxboard import unready
from traxel.jaxboard import SummaryWriter
jax.config.update("jax_num_cpu_devices", 2)
writer = SummaryWriter(sys.argv[1])
mesh, P = jax.make_mesh((2,), ("d",)), jax.P
values = np.arange(40_000, dtype=np.float32)
tree = {
    "sharded": jax.device_put(values, jax.NamedSharding(mesh, P("d"))),
    "replicated": jax.device_put(values, jax.NamedSharding(mesh, P())),
    "second": jax.device_put(values, jax.devices()[1]),
}
with jax.set_mesh(mesh):
    writer.histograms(tree, 1)
    jax.jit(lambda *pair: writer.histograms(pair, 2, prefix="jit"))(tree["sharded"], tree["replicated"])
    jax.eval_shape(lambda: writer.histogram("closed over", tree["second"]))
    mean = lambda x: writer.scalar("mean", jax.lax.pmean(x[0], "d"), 3)
    jax.jit(jax.shard_map(mean, in_specs=P("d"), out_specs=None))(tree["sharded"])
writer.flush()

with unready.arrays(np.float32(1)) as one:
    writer.scalar("forked", one, 1)
    warnings.simplefilter("ignore")
    if os.fork() == 0:
        writer.scalar("forked", 0.0, 0)
        writer.close()
        os._exit(0)
    assert os.wait()[1] == 0
    atexit.register(lambda: writer.histogram("at exit", tree["second"], step=5))
    for step in range(50):
        writer.histogram("last", tree["second"], step=step)
"""


@pytest.mark.slow
def test_several_devices_a_fork_and_an_exit_without_close(tmp_path):
    run_python(SEVERAL_DEVICES, tmp_path)
    assert events.scalars(tmp_path) == {"mean": [(3, 10_000)], "forked": [(0, 0), (1, 1)]}
    stored = events.read(tmp_path)
    sums = {tag: [each.histogram_value.sum for each in stored.Histograms(tag)] for tag in stored.Tags()["histograms"]}
    total = sum(range(40_000))
    once = {tag: [total] for tag in ["sharded", "replicated", "second", "jit/0", "jit/1", "closed over", "at exit"]}
    assert sums == once | {"last": [total] * 50}
