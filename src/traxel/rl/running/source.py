"""Where an RL run stands beside its learner: environments in mid-episode, replay buffer, record of play, phases."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from traxel.errors import UsageError, non_finite_error
from traxel.models.model import Tree
from traxel.rl.collectors.collector import Collector
from traxel.rl.datasets.dump import Dump
from traxel.rl.datasets.prefill import Prefill
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.evaluation.wrapper_statistics import statistics_of
from traxel.rl.experience.experience import Experience
from traxel.rl.experience.stored import StoredExperience
from traxel.rl.phases.phase import Phase, other_phases_error
from traxel.rl.spaces import Space, build_space
from traxel.settings.describe import is_described_by
from traxel.trainer.checkpoints.finding import find_weights
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.checkpoints.logs import Log
from traxel.trainer.distributed import hosts
from traxel.trainer.named_arrays import NamedArrays, under
from traxel.trainer.spec import Source
from traxel.trainer.starting.start import Start
from traxel.trainer.state import Learner

logger = logging.getLogger(__name__)

_SETTINGS_THAT_END_EPISODES = ("env_name", "env_kwargs", "env_backend", "n_envs", "len_history_for_policy")
_CHOOSE_WHAT_IS_IN_MEMORY = ("n_resident_shards", "redraw_every_n", "random_seed", "clip_rewards")


class RLSource(Source):
    """A run on a dataset has no collector.

    Attributes:
      phases: In the order in which they run.
      could_use_masks: Whether its actions could be masked and are not, until it has said so.
      final_check: May refuse the run once it has ended.
    """

    def __init__(self, collector: Collector | None, experience: Experience, dump: Dump | None) -> None:
        self.collector, self.experience, self.dump = collector, experience, dump
        self.phases: Sequence[Phase] = ()
        self._first_statistics: Statistics = {}
        self.could_use_masks = False
        self.final_check: Callable[[], None] = lambda: None
        self.note_statistics()

    def statistics(self) -> Statistics:
        """Returns those of the normalizing wrappers. It asks no worker or host, so it works alone and when closed."""
        return self._statistics

    def note_statistics(self) -> None:
        """Every host calls it whenever the environments have moved."""
        self._statistics = self.collector.statistics() if self.collector else {}

    def start(self, start: Start) -> Learner:
        # Weights mean nothing without the statistics that their inputs were normalized by.
        origin = start.restored or (start.init_checkpoint and self.statistics() and find_weights(start.init_checkpoint))
        self._first_statistics = statistics_of(origin) if origin else {}
        self._start_phases(start)
        episodes_go_on = self._start_collector(start)
        self.note_statistics()
        if self.collector and self.could_use_masks:
            self.could_use_masks = False  # Once is enough.
            if source := self.collector.offered_mask():
                logger.warning(
                    "The environment offers an action mask in %s, and this run ignores it. To choose only allowed "
                    "actions, set action_masks=True.",
                    source,
                )
        learner = self.experience.start(start.learner, start.seed, start.resumed, episodes_go_on)
        self._start_dump(None if start.is_new_branch else start.resumed, episodes_go_on)
        return learner

    def state(self) -> dict[str, Tree]:
        parts = {"collector": self.collector, "replay": self.experience, "played": self.dump}
        phases = {"phases": {phase.name: phase.state() for phase in self.phases}} if self.phases else {}
        return {name: part.state() for name, part in parts.items() if part} | phases

    def components(self) -> Mapping[str, Learner]:
        return {name: learner for phase in self.phases for name, learner in phase.components().items()}

    def phase_steps(self) -> dict[str, int]:
        return {phase.name: phase.step for phase in self.phases}

    def logs(self) -> Mapping[str, Log]:
        return {**self.experience.logs(), **({"played": self.dump} if self.dump else {})}

    def add_to(self, checkpoint: Checkpoint) -> Checkpoint:
        """The wrappers' statistics go wherever the weights do. The initial ones are from before the first reset."""
        statistics = self._first_statistics if checkpoint.is_initial else self.statistics()
        for name, array in statistics.items():
            if not np.isfinite(array).all():
                fix = "Bound what the environment gives them."
                raise non_finite_error(f"the wrappers' {name}", checkpoint.step, fix)
        own = {"wrapper_statistics": statistics} if statistics else {}
        return checkpoint.replace(network_spec=checkpoint.network_spec | own)

    def finish(self, saved_rows: Callable[[str], Iterator[tuple[int, NamedArrays]]]) -> None:
        if self.dump and hosts.is_chief():
            self.dump.write(lambda: saved_rows("played"))
        self.final_check()

    def _start_phases(self, start: Start) -> None:
        resumed = start.resumed
        if resumed and resumed.phase_steps.keys() != self.phase_steps().keys():
            raise other_phases_error(resumed)
        for phase in self.phases:
            phase.step = resumed.phase_steps[phase.name] if resumed else 0
            phase.start(start, under(f"phases/{phase.name}", resumed.source) if resumed else {})

    def _start_collector(self, start: Start) -> bool:
        """Returns whether every environment is in the episode where the checkpoint left it."""
        saved = under("collector", start.resumed.source) if start.resumed else {}
        if self.collector is None:
            return False
        if start.resumed is None or not saved:
            self.collector.start(start.seed, 0, self._first_statistics)
            return False
        old, now = start.resumed.settings, start.values
        changed = [name for name in _SETTINGS_THAT_END_EPISODES if not is_described_by(now[name], old[name])]
        if now["env_backend"] != "compiled" and old["n_hosts"] != now["n_hosts"]:
            changed.append("the number of hosts")
        if changed:
            self.collector.restart(start.seed, saved, self._first_statistics)
        reason = f"{changed[0]} has changed" if changed else self.collector.resume(start.seed, saved)
        if reason:
            logger.warning("The resume is inexact, and new episodes begin: %s.", reason)
        return not reason

    def _start_dump(self, own: Checkpoint | None, episodes_go_on: bool) -> None:
        played, old_path = (under("played", own.source), own.settings["trajectory_dump_dir"]) if own else ({}, None)
        if self.dump:
            self.dump.start(played, old_path, episodes_go_on)
        elif played:
            raise UsageError(
                f"trajectory_dump_dir was {old_path}, and without it the play that this run has saved would be lost. "
                "Keep it; or go on in a new output_dir, with resume_from."
            )


class ReplaySource(RLSource):
    """Also notices another dataset than the one that the run has trained on, or that filled its replay buffer.

    Attributes:
      prefill_fingerprint: That of the dataset which has filled the buffer, if one has.
    """

    def __init__(
        self,
        collector: Collector | None,
        experience: Experience,
        dump: Dump | None,
        fingerprints: Mapping[str, str],
        prefill: Prefill | None,
        action_space: Space,
    ) -> None:
        super().__init__(collector, experience, dump)
        self._fingerprints, self._prefill, self._action_space = fingerprints, prefill, action_space
        self.prefill_fingerprint: str | None = None

    def fingerprints(self) -> Mapping[str, str]:
        return self._fingerprints

    def start(self, start: Start) -> Learner:
        resumed, self.prefill_fingerprint = start.resumed, None
        if resumed and "replay" in resumed.logs:
            self.prefill_fingerprint = resumed.prefill_fingerprint
            if self._prefill:
                self._prefill.check_filled(self.prefill_fingerprint, bool(resumed.settings["prefill_dataset"]))
        learner = super().start(start)
        if resumed and (old_space := build_space(resumed.network_spec["action_space"])) != self._action_space:
            # As when the space followed from logged arrays, and is now an environment's.
            logger.warning(
                "The action space changed from %s to %s, so the same weights choose other actions.",
                *(old_space, self._action_space),
            )
        elif resumed and isinstance(self.experience, StoredExperience) and not self.experience.is_as_saved:
            # The oldest checkpoints have no fingerprint, but only a checksum of what was in memory.
            is_chosen_alike = all(resumed.settings[name] == start.values[name] for name in _CHOOSE_WHAT_IS_IN_MEMORY)
            if is_chosen_alike and not start.values["allow_new_data"]:
                raise UsageError(
                    f"The dataset {start.values['dataset']} is not the one that this run was trained on. "
                    "Give a new output_dir; or to go on with this data, set allow_new_data=True."
                )
        return learner

    def add_to(self, checkpoint: Checkpoint) -> Checkpoint:
        return super().add_to(checkpoint).replace(prefill_fingerprint=self.prefill_fingerprint)
