"""What a user says about data: its source, how to read it, and which sets a run has."""

import dataclasses
from typing import Annotated, Any

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, Flag, OptionalCount, Settings


def _check_boundaries(name: str, value: Any) -> tuple[int, ...]:
    return tuple(sorted(set(checks.tuple_of(checks.check_count)(name, value))))


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline(Settings):
    """A source of examples, with how to read it. Wherever one is taken, a bare source stands for the defaults.

    Attributes:
      source: Arrays, a data frame, a `.npz` file, a random-access dataset or a stream; or a function that returns one.
      input_key, target_key, weight_key: Where examples are dicts. A list of input keys gives the model a dict.
      preprocess: Maps whatever the source yields to an example. It must not be random.
      is_batched: Whether the source yields batches, and not single examples. It is then read as a stream.
      id_to_mask: Targets that equal it get weight 0.
      bucket_boundaries: For sequences of many lengths: the lengths to pad to. Each compiles once.
      shuffle: By default all is shuffled but a stream, which can only be within pools.
      pool_size: How many examples are read at once, to group them by length or to shuffle a stream.
      augment: `(inputs, targets, rng) -> (inputs, targets)`, for each batch of training, with a NumPy generator.
      n_prefetched_batches: How many a thread makes ahead. By default 4, and none for plain arrays in memory.
    """

    source: Any
    input_key: Any = "inputs"
    target_key: str = "targets"
    weight_key: str | None = None
    preprocess: checks.OptionalFunction = None
    is_batched: Flag = False
    id_to_mask: Annotated[int | None, checks.optional(checks.whole_number(-(2**31)))] = None
    bucket_boundaries: Annotated[tuple[int, ...], _check_boundaries] = ()
    shuffle: checks.OptionalFlag = None
    pool_size: Count = 2048
    augment: checks.OptionalFunction = None
    n_prefetched_batches: checks.OptionalNatural = None

    def choices(self) -> dict[str, Any]:
        """Returns the settings that differ from the defaults, and can change a run."""
        fields = [field for field in dataclasses.fields(self) if field.name not in ("source", "n_prefetched_batches")]
        return {field.name: value for field in fields if (value := getattr(self, field.name)) != field.default}


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs(Settings):
    """The data for `train`. Each set is a `Pipeline` or a bare source; the rest is as in the tasks."""

    train_data: Any
    eval_data: Any = None
    batch_size: Count = 32
    eval_batch_size: OptionalCount = None
    n_eval_batches: OptionalCount = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_data is None and (self.eval_batch_size or self.n_eval_batches):
            raise UsageError("eval_batch_size and n_eval_batches would be ignored without eval_data. Add some.")
