"""What a user says about data: its source, how to read it, and which sets a run has."""

import dataclasses
from typing import Annotated, Any

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.checks import Count, Flag, OptionalCount, Settings
from traxel.supervised.data.holding_out import Part

ONLY_FOR_TRAINING = ("augment", "shuffle", "pool_size", "n_prefetched_batches")


def _check_boundaries(name: str, value: Any) -> tuple[int, ...]:
    return tuple(sorted(set(checks.tuple_of(checks.check_count)(name, value))))


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline(Settings):
    """A source of examples, with how to read it. Wherever one is taken, a bare source gets these defaults.

    Attributes:
      source (data): Arrays, a data frame, a `.npz` file, a random-access dataset or a stream; or a function that
        returns one.
      input_key (str | list[str]): The key of the inputs in a dict, a frame or a `.npz` file. A list of keys gives the
        model a dict.
      target_key: The key of the targets.
      weight_key: The key of the examples' weights. None means 'weights', if that is there.
      preprocess (Callable | None): Maps whatever the source yields to an example. It must not be random.
      is_batched: Whether the source yields batches. They are then read as a stream, and cut anew to the task's size.
      id_to_mask: Targets that equal this get weight 0, as padding should.
      bucket_boundaries: For sequences of many lengths: the lengths to pad to, with zeros at the end. Each compiles
        once, and padded targets get weight 0.
      shuffle: Whether to shuffle the training examples. None shuffles all but streams, which can only be shuffled
        within pools.
      pool_size: How many examples are read at once, to group them by length or to shuffle a stream.
      augment (Callable | None): Data augmentation: `(inputs, targets, rng) -> (inputs, targets)`, for each training
        batch, with a seeded NumPy generator.
      n_prefetched_batches: How many batches a background thread prepares ahead. None means 4, or 0 for plain arrays in
        memory.
      teacher_forcing: For an encoder-decoder of your own; `Transformer` turns it on. An example is then `(source,
        target)` tokens, and the model gets both. Zeros at their ends are padding, the buckets are powers of two unless
        given, and a stream may yield batches.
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
    teacher_forcing: Flag = False

    def choices(self) -> dict[str, Any]:
        """Returns the settings that differ from the defaults, and can change a run."""
        fields = [f for f in dataclasses.fields(Pipeline) if f.name not in ("source", "n_prefetched_batches")]
        return {field.name: value for field in fields if (value := getattr(self, field.name)) != field.default}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PartOfPipeline(Pipeline):
    """One side of the split that `eval_fraction` makes."""

    part: Part

    def choices(self) -> dict[str, Any]:
        return super().choices() | {"eval_fraction": self.part.eval_fraction}


def _split(labeled_data: Any, eval_fraction: float) -> tuple[Pipeline, Pipeline]:
    whole = labeled_data if isinstance(labeled_data, Pipeline) else Pipeline(labeled_data)
    settings = {field.name: getattr(whole, field.name) for field in dataclasses.fields(Pipeline)}
    for_evaluation = {name: value for name, value in settings.items() if name not in ONLY_FOR_TRAINING}
    part = Part(eval_fraction, is_held_out=False, fingerprints=set())
    return (
        PartOfPipeline(**settings, part=part),
        PartOfPipeline(**for_evaluation, part=dataclasses.replace(part, is_held_out=True)),
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs(Settings):
    """The data for `train`.

    Attributes:
      train_data (Pipeline | data): The training set: a `Pipeline`, or any source that it takes.
      eval_data (Pipeline | data | None): The validation set, in the same forms.
      batch_size: The examples in one update, over all devices.
      eval_batch_size: The examples in one batch of evaluation, which does not change the result. None means 256.
      n_eval_batches: Evaluates only the first so many batches, in place of a whole pass.
      eval_fraction: In place of `eval_data`, holds out this fraction of `train_data` at random, such as 0.1. Every run
        holds out the same examples, whatever its seed. The two attributes are then the two parts.
    """

    train_data: Any
    eval_data: Any = None
    batch_size: Count = 32
    eval_batch_size: OptionalCount = None
    n_eval_batches: OptionalCount = None
    eval_fraction: Annotated[float | None, checks.optional(checks.number(0, 1, exclude_low=True))] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_fraction:
            if self.eval_data is not None or isinstance(self.train_data, PartOfPipeline):
                raise UsageError("eval_fraction splits data that has no eval_data yet. Give one of the two.")
            for name, data in zip(
                ("train_data", "eval_data"), _split(self.train_data, self.eval_fraction), strict=True
            ):
                object.__setattr__(self, name, data)
        if self.eval_data is None and (self.eval_batch_size or self.n_eval_batches):
            raise UsageError("eval_batch_size and n_eval_batches would be ignored without eval_data. Add some.")
