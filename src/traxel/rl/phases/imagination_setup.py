"""Gives a trainer its start in imagination, or refuses one that cannot work."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from traxel.errors import UsageError
from traxel.rl import masks
from traxel.rl.collectors.collector import CollectionSettings, Collector
from traxel.rl.collectors.simulated import SimulatedCollector
from traxel.rl.experience.experience import Experience
from traxel.rl.experience.fresh import FreshExperience
from traxel.rl.experience.replayed import ReplayedExperience
from traxel.rl.networks.base import BodySettings
from traxel.rl.phases.given_model import COMPONENT, GivenModel
from traxel.rl.phases.imagination import IMAGINED, Imagination
from traxel.rl.phases.phase import other_phases_error
from traxel.rl.phases.settings import ImaginationSettings
from traxel.rl.problem import Solution
from traxel.rl.replay.settings import ReplaySettings
from traxel.rl.replay.store import ReplayStore
from traxel.rl.types import Algorithm
from traxel.trainer.checkpoints.reading import saved_checkpoint

logger = logging.getLogger(__name__)

_DEFAULT_HORIZON = 1000


@dataclasses.dataclass(frozen=True)
class ImaginationSetup:
    """What a trainer makes of `ImaginationSettings` with `n_imagined_steps`."""

    settings: ImaginationSettings
    model: GivenModel

    def network_spec(self) -> dict[str, Any]:
        return {COMPONENT: self.model.spec}

    def make_phase(
        self,
        solution: Solution,
        n_envs: int,
        store: ReplayStore | None,
        real_collector: Collector,
        collection: CollectionSettings,
        time_limit: int | None,
    ) -> Imagination:
        """`solution` is what learns in imagination, in `n_envs` environments. `time_limit` is the real one's."""
        settings, algorithm, pace, devices = self.settings, solution.algorithm, solution.pace, real_collector.devices
        self._check_fits(solution, real_collector)
        real_limits = filter(None, [collection.max_timestep, time_limit])
        horizon = settings.imagined_horizon or min(real_limits, default=_DEFAULT_HORIZON)
        if not (settings.imagined_horizon or collection.max_timestep or time_limit):
            logger.info("The environment declares no time limit, so imagined_horizon is %s steps.", f"{horizon:,}")
        collector = SimulatedCollector(
            self.model.module,
            self.model.shapes,
            settings.simulation,
            solution.network.observation_space,
            algorithm.actor,
            devices,
            (pace.round_size // n_envs, n_envs),
            CollectionSettings(max_timestep=horizon, clip_rewards=collection.clip_rewards),
        )
        experience: Experience
        if isinstance(algorithm, Algorithm):
            if settings.imagined_replay_steps is not None:
                raise UsageError(
                    "imagined_replay_steps is for a policy that learns from a replay buffer. Leave it out."
                )
            experience, store = FreshExperience(algorithm, collector, pace, should_keep_play=False), None
        else:
            assert store
            experience = ReplayedExperience(algorithm, store, collector, devices, pace, None, should_keep_play=False)
        return Imagination(settings, self.model, collector, experience, real_collector, store, solution.metrics)

    def _check_fits(self, solution: Solution, real_collector: Collector) -> None:
        network, module = solution.network, self.model.module
        if masks.is_masked(network.observation_space):
            raise UsageError("A world model predicts no action masks. Leave action_masks or n_imagined_steps out.")
        if solution.replay and solution.replay.hindsight:
            raise UsageError("A world model's rewards cannot be relabelled. Leave hindsight or n_imagined_steps out.")
        if real_collector.statistics():
            raise UsageError(
                "A world model knows nothing of the environment's normalizing wrappers, so the policy would meet other "
                "numbers after n_imagined_steps. Take them off; normalize_observations and normalize_rewards do it."
            )
        assert module.window
        module.suited_to((network.observation_space, network.action_space), module.window)
        self.settings.simulation.check_fits(module)


def set_up_imagination(
    settings: ImaginationSettings, body: BodySettings, replay_settings: ReplaySettings, places: Sequence[Path | None]
) -> ImaginationSetup | None:
    """Returns None for a run that has none. `places` are where the run that is resumed may be."""
    path, n_steps = body.init_policy_from_world_model_output_dir, settings.n_imagined_steps
    if path is None:
        if n_steps:
            raise UsageError(
                "n_imagined_steps needs a world model to imagine in. Set init_policy_from_world_model_output_dir."
            )
        return None
    saved = saved_checkpoint(*places)
    if saved and (IMAGINED in saved.phase_steps) != bool(n_steps):
        raise other_phases_error(saved)
    if not n_steps:
        return None
    for name in ("dataset", "prefill_dataset"):
        if getattr(replay_settings, name) is not None:
            raise UsageError(
                f"n_imagined_steps and {name} would both fill the replay buffer. Leave {name} out; a world model can "
                "learn from that data through episode_inputs."
            )
    return ImaginationSetup(settings, GivenModel(path, saved))
