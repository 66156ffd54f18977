"""Host environments that are spread over several hosts."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from traxel.errors import TraxelError
from traxel.models.model import Tree
from traxel.rl.collectors.collector import Collector
from traxel.rl.envs import calls
from traxel.rl.envs.calls import Outcome
from traxel.rl.envs.host.wrappers import Statistics, pooled
from traxel.rl.types import EpisodeTotals, Rollout
from traxel.seeds import derive_seed
from traxel.trainer.distributed import hosts
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import NamedArrays, to_named, under
from traxel.trainer.schedules.scheduled import Clock
from traxel.trainer.state import Learner


class SpreadCollector(Collector):
    """Each host steps its own share with `own`. They exchange whole rounds, so that all learn from the same."""

    def __init__(self, own: Collector, devices: Devices, shape: tuple[int, int]) -> None:
        super().__init__(devices, shape)
        self._own = own

    def start(self, seed: int, first_episode: int = 0, statistics: Statistics | None = None) -> None:
        self.seed = seed
        self._own.start(derive_seed(seed, "host", hosts.index()), first_episode, statistics)

    def restart(self, seed: int, saved: NamedArrays, statistics: Statistics | None = None) -> None:
        self.seed = seed
        self._own.restart(derive_seed(seed, "host", hosts.index()), saved, statistics)

    def resume(self, seed: int, saved: NamedArrays) -> str | None:
        self.seed = seed
        reason = self._own.resume(derive_seed(seed, "host", hosts.index()), under(f"hosts/{hosts.index()}", saved))
        return next(filter(None, hosts.gather(reason)), None)

    def state(self) -> Tree:
        states = hosts.gather(to_named(self._own.state()))
        return {"hosts": states, "episode": np.concatenate([state["episode"] for state in states])}

    def collect(self, learner: Learner, epoch: int, round_index: int, clock: Clock) -> tuple[Rollout, EpisodeTotals]:
        own, totals = self._own.collect(learner, epoch, round_index, clock)
        parts = hosts.gather((own._replace(carry=(), collected_by=()), own.carry, totals))
        steps, carries, all_totals = zip(*parts, strict=True)
        rollout = jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), *steps)
        carry = jax.tree.map(lambda *leaves: np.concatenate(leaves), *carries)
        return rollout._replace(carry=carry, collected_by=own.collected_by), jax.tree.map(
            lambda *x: sum(x), *all_totals
        )

    def first_observations(self, seed: int, n: int) -> Tree:
        return hosts.gather(self._own.first_observations(seed, n))[0]

    def call_envs(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """Every host raises if one fails, so that they stay in step."""
        try:
            own = Outcome(self._own.call_envs(name, args, kwargs))
        except TraxelError as error:
            own = Outcome(error=error)
        outcomes = list(map(calls.unpack, hosts.gather(calls.pack(own))))
        for index, outcome in enumerate(outcomes):
            if outcome.error:
                raise type(outcome.error)(f"On host {index}: {outcome.error}")
        return [answer for outcome in outcomes for answer in outcome.answer]

    def offered_mask(self) -> str | None:
        return self._own.offered_mask()

    def statistics(self) -> Statistics:
        own = self._own.statistics()
        return own and pooled(hosts.gather(own))

    def take_timings(self) -> dict[str, float]:
        return self._own.take_timings()
