import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support.runs import free_port, python_environment

ONE_HOST = """
import json, sys
import jax, numpy as np
address, host_id = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, host_id, cluster_detection_method="deactivate", coordinator_bind_address=address
)
from tests.support.curricula import Levels
from tests.support.envs import Counter
from traxel.errors import RunError
from traxel.trainer.named_arrays import to_named
from traxel.rl.types import Action, Actor
from traxel.rl.collectors.collector import CollectionSettings
from traxel.rl.collectors.factory import make_collector
from traxel.rl.envs.registry import EnvSettings, open_env
from traxel.trainer import Learner
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.schedules.scheduled import Clock

# Its sample is the step that its exploration was drawn for.
actor = Actor(
    lambda weights, state, carry, observation, noise: (Action(noise, (0 * noise).astype("int32")), carry),
    lambda key, shape: jax.numpy.zeros(shape),
    explore=lambda key, clock: clock.step,
)
env = open_env(Counter, EnvSettings(n_envs=2))
collector = make_collector(env, actor, Devices(1, spans_hosts=True), (100, 4), CollectionSettings())
collector.start(0)
clock = Clock(np.float32(1000))
rounds = [collector.collect(Learner((), (), ()), 0, i, clock.after(400 * i))[0].action for i in range(4)]

def levels(n_envs):
    env = open_env(Levels, EnvSettings(n_envs=n_envs))
    return make_collector(env, actor, Devices(1, spans_hosts=True), (2, 2 * n_envs), CollectionSettings())

def play():
    return collector.collect(Learner((), (), ()), 0, 0, clock)[0].next_observation.tolist()

collector = levels(2)
collector.start(0)
play()
collector.call_envs("harder", (), {"by": host_id + 1})
try:
    collector.call_envs("harder", (), {"by": "much" if host_id else 0})
except RunError as error:
    failure = str(error)
play()
saved, after = to_named(collector.state()), play()
collector.call_envs("harder", (), {})
resumed = [collector.resume(0, saved), play() == after, collector.call_envs("level", (), {})]
collector = levels(1)
collector.restart(0, saved)
print(json.dumps([np.ravel(rounds).tolist(), failure, resumed, collector.call_envs("level", (), {})]))
"""


@pytest.mark.slow
def test_exploration_and_calls_span_all_hosts():
    command = [sys.executable, "-c", ONE_HOST, f"127.0.0.1:{free_port()}"]
    hosts = [subprocess.Popen([*command, n], env=python_environment(), stdout=subprocess.PIPE) for n in "01"]
    try:
        printed = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    for lines in printed:
        steps, failure, resumed, restarted = json.loads(lines.splitlines()[-1])
        np.testing.assert_array_equal(steps, np.arange(1000, 2600))
        assert (failure[:9], "TypeError" in failure) == ("On host 1", True)
        assert (resumed, restarted) == ([None, True, [2, 2, 3, 3]], [2, 2])
