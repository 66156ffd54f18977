"""Parallel text files, as pairs of sequences for an encoder-decoder."""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from traxel.errors import UsageError
from traxel.settings import checks
from traxel.settings.documentation import documented
from traxel.supervised.data.described import Description
from traxel.supervised.data.files.reading import spooled
from traxel.supervised.data.pipeline import Inputs, Pipeline
from traxel.supervised.data.text.codecs import Codec, open_codec
from traxel.supervised.data.text.lines import read_lines
from traxel.supervised.data.text.windows import text_files
from traxel.supervised.metrics.per_example import MetricFn, sequence_accuracy

logger = logging.getLogger(__name__)

_DEFAULT_EVAL_FRACTION = 0.1
_DEFAULT_N_HELD_OUT = 2000
_N_JOINED = 2**12

_Pair = tuple[str, str]


class TextPairs(Description):
    """A dataset of `(source, target)` tokens, which lie in a temporary file."""

    def __init__(self, name: str, pairs: Iterable[_Pair], codec: Codec, max_length: int) -> None:
        self.codec, n_dropped = codec, 0
        sizes: list[int] = []

        def pieces() -> Iterator[bytes]:
            nonlocal n_dropped
            for source, target in pairs:
                tokens = [codec.encode_sequence(text) for text in (source, target)]
                if source and target and max(map(len, tokens)) <= max_length:
                    # The text is the reference for scores, since a tokenizer may not give it back as it was.
                    parts = [*(each.tobytes() for each in tokens), target.encode()]
                    sizes.extend(map(len, parts))
                    yield b"".join(parts)
                else:
                    n_dropped += 1

        each = pieces()
        self._data = spooled(iter(lambda: b"".join(itertools.islice(each, _N_JOINED)), b""))
        self._offsets = np.cumsum([0, *sizes])
        dropped = f"{n_dropped:,} pairs of {name}, which have an empty line or over max_length={max_length} tokens"
        if not sizes:
            fix = "Give more text, or raise max_length" if n_dropped else "Give more text"
            raise UsageError(f"There are no pairs for {name}{f', after dropping {dropped}' * bool(n_dropped)}. {fix}.")
        if n_dropped:
            logger.warning("Keeping %s, and dropping %s.", f"{len(self):,}", dropped)

    def __len__(self) -> int:
        return len(self._offsets) // 3

    def __getitem__(self, number: int) -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
        source, target, _ = self._parts(number)
        return np.frombuffer(source, self.codec.dtype), np.frombuffer(target, self.codec.dtype)

    @property
    def arrays(self) -> list[Any]:
        return [self._data, self._offsets]

    def longest_example(self) -> int:
        return int(np.diff(self._offsets).reshape(-1, 3)[:, :2].max(axis=1).argmax())

    def pipeline(self, bucket_boundaries: Any = ()) -> Pipeline:
        made = Pipeline(self, bucket_boundaries=bucket_boundaries, teacher_forcing=True)
        longest = max(map(len, self[self.longest_example()]))
        if longest > (last := max(made.bucket_boundaries, default=longest)):
            raise UsageError(
                f"A pair has {longest} tokens, and the last of bucket_boundaries is {last}. Add a larger one, or lower "
                "max_length."
            )
        return made

    def default_metrics(self, loss_fn: MetricFn) -> dict[str, MetricFn]:
        return super().default_metrics(loss_fn) | {"sequence_accuracy": sequence_accuracy}

    def reference(self, number: int) -> str:
        return self._parts(number)[2].decode()

    def _parts(self, number: int) -> list[bytes]:
        at = 3 * range(len(self))[number]
        return [self._data[start:end].tobytes() for start, end in itertools.pairwise(self._offsets[at : at + 4])]


@documented(text_files)
def paired_text_files(
    source_paths: Any,
    target_paths: Any,
    max_length: int = 256,
    batch_size: int = 32,
    tokenizer: Any = None,
    eval_source_paths: Any = None,
    eval_target_paths: Any = None,
    eval_fraction: float | None = None,
    bucket_boundaries: Sequence[int] = (),
    n_reserved_ids: int = 2,
    encoding: str = "utf-8",
    eval_batch_size: int | None = None,
) -> Inputs:
    """Returns the `Inputs` for an encoder-decoder, from files in which line n of one is the answer to that of another.

    Token 0 is padding, and token 1 ends each sequence. Spaces at either end of a line are dropped.

    Args:
      source_paths (path | list[path]): The files of the sources. A file may be compressed by gzip, bzip2 or xz.
      target_paths (path | list[path]): The files of the targets, in the same order.
      max_length: Drops each pair in which a side has more tokens, counting the end token. Pairs with an empty line go
        too. It logs how many, for training and for evaluation.
      batch_size: The pairs in one update.
      eval_source_paths (path | list[path] | None): The sources for evaluation.
      eval_target_paths (path | list[path] | None): The targets for evaluation.
      eval_fraction: Without those files, about this fraction is held out, by a hash of the source, so that no source is
        on both sides. None means 0.1, or about 2,000 pairs if that is less.
      bucket_boundaries (list[int]): The lengths that pairs are padded to. A batch holds pairs of like length,
        and each length compiles once. By default they are the powers of two from 16 on,
        up to the model's `max_len`.
      n_reserved_ids: Is added to the tokenizer's tokens, to make room for those two, so bytes need a vocabulary of 258.
        Give 0 for a tokenizer whose 0 and 1 already mean that, as T5's do.
      eval_batch_size: The pairs in one batch of evaluation. None means 64.
    """
    max_length = checks.check_count("max_length", max_length)
    if n_reserved_ids not in (0, 2):
        raise UsageError(f"n_reserved_ids must be 2, or 0 for a tokenizer that has both, but is {n_reserved_ids!r}.")
    codec, encoding = open_codec(tokenizer, int(n_reserved_ids)), checks.text("encoding", encoding)
    files = _paired_files("", source_paths, target_paths)
    eval_files = []
    if eval_source_paths is not None or eval_target_paths is not None:
        if eval_fraction is not None:
            raise UsageError("eval_fraction would be ignored, because there are files for evaluation. Leave it out.")
        eval_files = _paired_files("eval_", eval_source_paths, eval_target_paths)
    if shared := {source.resolve() for source, _ in files} & {source.resolve() for source, _ in eval_files}:
        raise UsageError(f"{min(shared)} is among both source_paths and eval_source_paths, so it is not held out.")

    training, held_out = _read_pairs(files, encoding), _read_pairs(eval_files, encoding)
    if not eval_files:
        if eval_fraction is None:
            n_pairs = sum(1 for _ in _read_pairs(files, encoding))
            eval_fraction = min(_DEFAULT_EVAL_FRACTION, _DEFAULT_N_HELD_OUT / max(n_pairs, 1))
        share = checks.number(0, 1)("eval_fraction", eval_fraction)
        training = (pair for pair in training if _hash_of(pair[0]) >= share)
        held_out = (pair for pair in _read_pairs(files, encoding) if _hash_of(pair[0]) < share)

    def pipeline(name: str, pairs: Iterable[_Pair]) -> Pipeline:
        return TextPairs(name, pairs, codec, max_length).pipeline(bucket_boundaries)

    if eval_fraction == 0:
        return Inputs(pipeline("training", training), None, batch_size, eval_batch_size)
    return Inputs(pipeline("training", training), pipeline("evaluation", held_out), batch_size, eval_batch_size or 64)


def _paired_files(prefix: str, source_paths: Any, target_paths: Any) -> list[tuple[Path, Path]]:
    names = f"{prefix}source_paths", f"{prefix}target_paths"
    sources, targets = (
        checks.tuple_of(checks.local_path)(name, () if paths is None else paths)
        for name, paths in zip(names, (source_paths, target_paths), strict=True)
    )
    if len(sources) != len(targets) or not sources:
        raise UsageError(f"{names[0]} has {len(sources)} files, and {names[1]} {len(targets)}. Give one for each.")
    return list(zip(sources, targets, strict=True))


def _read_pairs(files: Sequence[tuple[Path, Path]], encoding: str) -> Iterator[_Pair]:
    """Blank lines at the end of a file do not count."""
    for paths in files:
        n_lines, is_uneven = [0, 0], False
        for lines in itertools.zip_longest(*(read_lines(path, encoding) for path in paths)):
            n_lines = [n + (line is not None) for n, line in zip(n_lines, lines, strict=True)]
            source, target = ((line or "").strip() for line in lines)
            is_uneven |= None in lines and bool(source or target)
            if source or target:
                yield source, target
        if is_uneven:
            raise UsageError(
                f"{paths[0]} has {n_lines[0]:,} lines, and {paths[1]} {n_lines[1]:,}, so they are not aligned. Give "
                "each pair one line in both. A lone carriage return also ends a line."
            )


def _hash_of(text: str) -> float:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest()) / 2**32
