"""What a dataset is, and the checks that every one passes on its way into a replay."""

import abc
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from traxel.errors import UsageError
from traxel.rl.batches import conform, no_choice
from traxel.rl.datasets.env_specs import NamedEnv
from traxel.rl.networks.distributions import distribution_for
from traxel.rl.replay.transitions import Transitions
from traxel.rl.spaces import Space, map_space

_BOX_TOLERANCE = 1e-4


class Dataset(abc.ABC):
    """Logged episodes.

    Attributes:
      name: What messages call it: its path, or the setting that held its arrays.
      shard_sizes: At most how many rows each shard gives. A shard is in memory whole or not at all.
      is_sharded: Whether its format has shards at all.
      has_terminal_observations: If not, a row that is `terminated` may hold a stand-in for an observation that was
        never logged. Its action and reward are true.
    """

    name: str
    observation_space: Space
    action_space: Space
    shard_sizes: list[int]
    is_sharded = False
    has_terminal_observations = True

    def environment(self, for_evaluation: bool = True) -> NamedEnv | None:
        """Returns the one that it is to be scored in, or was recorded in, if that is known and installed."""
        return None

    def has_masks(self) -> bool:
        """Whether it holds action masks. They are read if its observation space is a masked one."""
        return False

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Returns a digest of the data, wherever it lies."""

    @abc.abstractmethod
    def read(self, shard: int) -> Iterator[Transitions]:
        """Yields checked pieces, whose actions are samples as a policy's distribution has them."""

    @abc.abstractmethod
    def adopt_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Takes on an environment's spaces, or refuses them if the data is at odds with them."""


class FolderDataset(Dataset):
    """One whose files are read as they are needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path.parent if path.name in ("data", "replay_logs") else path)
        self._digest: tuple[object, str] = (None, "")

    def fingerprint(self) -> str:
        """The files are read again only once one has been written."""
        try:
            stamps = {file: (file.stat().st_size, file.stat().st_ctime_ns) for file in self._files()}
            if stamps != self._digest[0]:
                digests = b"".join(map(self._digest_of, stamps))
                self._digest = stamps, hashlib.sha256(digests).hexdigest()
        except OSError as error:
            raise misfit(error.filename or self.path, "it", f"cannot be read ({error.strerror})") from error
        return self._digest[1]

    def _digest_of(self, file: Path) -> bytes:
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").digest()

    @abc.abstractmethod
    def _files(self) -> list[Path]:
        """Returns those that hold the steps, in a fixed order."""


def misfit(file: object, field: str, problem: object) -> UsageError:
    return UsageError(f"{file}: {field} {problem}. Restore the file, or record the dataset again.")


def checked_leaf(space: Any, values: Any, is_action: bool = False) -> Any:
    """Returns an array in a replay's type, or raises `ValueError`. A Box's bounds are held against actions only."""
    values = conform(space, np.asarray(values))
    is_wrong = ~np.isfinite(values)
    if not isinstance(space, spaces.Box):
        is_wrong |= no_choice(space, values)
    elif is_action:
        with np.errstate(over="ignore"):  # The values have been rounded so too.
            low, high = space.low.astype(np.float32), space.high.astype(np.float32)
        is_wrong |= (values < low - _BOX_TOLERANCE) | (values > high + _BOX_TOLERANCE)
    if is_wrong.any():
        raise ValueError(f"{values[is_wrong][0]} is among them")
    return values


def checked_values(file: object, field: str, space: Space, batch: Any, is_action: bool = False) -> Any:
    """As `checked_leaf`, for any space. Actions become samples."""
    try:
        values = map_space(functools.partial(checked_leaf, is_action=is_action), space, batch)
    except (ValueError, TypeError, LookupError) as error:
        raise misfit(file, field, f"do not fit {space}: {error}") from error
    return distribution_for(space).to_sample(values) if is_action else values


def checked_rewards(file: object, field: str, rewards: Any) -> Any:
    return checked_values(file, field, spaces.Box(-np.inf, np.inf, ()), rewards)


def n_rows_of(tree: Any) -> set[int]:
    return {len(leaf) for leaf in jax.tree.leaves(tree)}
