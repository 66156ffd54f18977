"""The curves of the user's own numbers: the keys of `log_info`, and the success rate."""

import collections
from collections.abc import Callable, Collection, Mapping, Set
from typing import Any

from traxel.errors import UsageError, suggest
from traxel.rl.envs.reading import SUCCESS, Reading
from traxel.rl.tracking import tallies
from traxel.rl.tracking.metrics import info_metric
from traxel.trainer.tracking.curves import Curve
from traxel.trainer.tracking.history import History
from traxel.trainer.tracking.metrics import Metric

PATIENCE_IN_EPISODES = 20


class InfoCurves:
    """A curve begins with the first episode that gives its key. The history tells, so a resume logs the same points.

    Args:
      reading: Names the keys.
      keys_given: For each of 'rl' and 'eval' that has environments, returns the keys of their latest `info`.
      is_one_env: Whether both play the same environment, so that what one has given, the other could.
      followed: Returns the curves that choose a checkpoint or stop the run.
    """

    def __init__(
        self,
        reading: Reading,
        keys_given: Mapping[str, Callable[[], Collection[str]]],
        is_one_env: bool,
        followed: Callable[[], Set[Curve]],
    ) -> None:
        self._reading, self._keys_given, self._followed = reading, keys_given, followed
        self._alike = {mode: list(keys_given) if is_one_env else [mode] for mode in keys_given}
        self._metrics = {
            mode: {key: info_metric(key, reduction, mode) for key, reduction in reading.reductions.items()}
            for mode in keys_given
        }
        self._n_episodes: dict[tuple[str, str], float] = collections.defaultdict(float)
        self._known: set[tuple[str, str]] = set()

    def metrics(self, mode: str) -> list[Metric]:
        return list(self._metrics.get(mode, {}).values())

    def points(self, mode: str, totals: Any, n_episodes: float, history: History) -> dict[str, float]:
        """Takes the `tallies.totals` of the episodes that have just ended."""
        points = {}
        for key, (mean, is_given) in tallies.means(self._reading, totals, n_episodes).items():
            tag = self._metrics[mode][key].tag
            if is_given or any(history.latest(alike, tag) for alike in self._alike[mode]):
                self._known.update((alike, key) for alike in self._alike[mode])
                if mean is not None:
                    points[tag] = mean
        for key, n_read in tallies.n_read(self._reading, totals, n_episodes).items():
            self._n_episodes[mode, key] += n_read
            if self._n_episodes[mode, key] >= PATIENCE_IN_EPISODES:
                self._refuse_unknown(mode, key)
        return points

    def check_all_appeared(self) -> None:
        """For the end of a run, which may come sooner than a refusal."""
        for (mode, key), n_episodes in self._n_episodes.items():
            if n_episodes:
                self._refuse_unknown(mode, key)

    def _refuse_unknown(self, mode: str, key: str) -> None:
        curve = self._metrics[mode][key].curve
        if (mode, key) not in self._known and (key in self._reading.log_info or curve in self._followed()):
            if key not in (given := self._keys_given[mode]()):
                whose = "evaluation" if mode == "eval" else "training"
                raise missing_key_error(key, given, f"in {self._n_episodes[mode, key]:,.0f} {whose} episodes")
            self._known.add((mode, key))


def missing_key_error(key: str, given: Collection[str], where: str) -> UsageError:
    asker = "The success rate needs" if key == SUCCESS else "log_info names"
    found = f"It has {', '.join(map(repr, sorted(given)))}.{suggest(key, given)}" if given else "It is empty."
    return UsageError(
        f"{asker} {key!r}, and the info of the environment's `step` never had that key {where}. {found} "
        "If the key is only rare, give it as None or NaN on the other steps."
    )
