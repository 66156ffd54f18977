import codecs
import gzip
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sacrebleu
import tokenizers
from flax import linen

import traxel
from tests.support import events
from tests.support.networks import OwnEncoderDecoder, tiny_lm, tiny_transformer
from tests.support.runs import record_of
from traxel import UsageError, supervised
from traxel.cli.main import main
from traxel.supervised import Inputs, Pipeline, paired_text_files

NUMBERS = {"one": "eins", "two": "zwei", "five": "fünf"}
ENGLISH = [" ".join(words) for n in (1, 4) for words in itertools.product(NUMBERS, repeat=n)]
GERMAN = [" ".join(map(NUMBERS.get, line.split())).capitalize() for line in ENGLISH]


def write_pairs(folder, sources=ENGLISH, targets=GERMAN, name="train"):
    for suffix, lines in [("en", sources), ("de", targets)]:
        (folder / f"{name}.{suffix}").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return folder / f"{name}.en", folder / f"{name}.de"


def texts_of(pipeline):
    pairs = pipeline.source
    return [tuple(bytes(tokens[:-1].astype("u1") - 2).decode() for tokens in pairs[n]) for n in range(len(pairs))]


def lowercasing_words():
    words = ["?", *NUMBERS, *NUMBERS.values()]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def test_a_transformer_translates_and_is_scored_against_the_text_as_it_was_written(tmp_path, capsys):
    inputs = paired_text_files(*write_pairs(tmp_path), tokenizer=lowercasing_words(), eval_fraction=0.15)
    metrics = [supervised.bleu, supervised.chrf, supervised.sequence_accuracy]
    model, run = tiny_transformer(9, d_model=32), tmp_path / "run"
    loop = supervised.train(run, model, inputs, lr_schedule_fn=0.01, metrics=metrics, steps=200, random_seed=0)
    held_out = inputs.eval_data.source
    references = [held_out.reference(n) for n in range(len(held_out))]
    outputs = traxel.load_model(run).sample([ENGLISH[GERMAN.index(reference)] for reference in references])
    assert np.mean([output == reference.lower() for output, reference in zip(outputs, references, strict=True)]) > 0.7
    scores = {name: loop.history.get("eval", f"metrics/{name}")[-1][1] for name in ("bleu", "chrf")}
    expected = {
        "bleu": sacrebleu.corpus_bleu(outputs, [references]),
        "chrf": sacrebleu.corpus_chrf(outputs, [references]),
    }
    assert scores == pytest.approx({name: each.score for name, each in expected.items()})
    assert traxel.load_model(run).evaluate(inputs.eval_data, metrics[:2], batch_size=3) == pytest.approx(scores)
    shown = events.read(run / "eval").Tensors("decoded")[-1].tensor_proto.string_val[0].decode()
    assert f"output:    {outputs[0]}" in shown

    (tmp_path / "new.en").write_bytes(codecs.BOM_UTF8 + b"two five one one\r\n\r\nfive two two one\r\n")
    assert main(["sample", str(run), f"--prompt_file={tmp_path / 'new.en'}", "--n_beams=3"]) == 0
    assert capsys.readouterr().out == "zwei fünf eins eins\n\nfünf zwei zwei eins\n"
    assert main(["sample", str(run), "--prompt=one two five one", "--end_token=fünf", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["continuation"] == "eins zwei"


def test_files_as_people_save_them_equal_clean_ones(tmp_path):
    sources, targets = ["a\u2028b", "c\x85d", "e"], ["x", "y\x0cy", "ü"]
    paths = write_pairs(tmp_path, sources, targets)
    paths[0].write_bytes(codecs.BOM_UTF8 + " \r\n".join(sources).encode() + b"\r\n\r\n")
    paths[1].write_bytes(gzip.compress("\n".join(targets).encode("utf-16")))
    assert texts_of(paired_text_files(*paths, eval_fraction=0).train_data) == list(zip(sources, targets, strict=True))


def test_long_and_half_empty_pairs_are_dropped_and_counted(tmp_path, caplog):
    paths = write_pairs(tmp_path, ["abc", "abcd", "", "a", "b"], ["x", "x", "x", "wxyz", "xyz"])
    inputs = paired_text_files(*paths, max_length=4, eval_fraction=0)
    assert texts_of(inputs.train_data) == [("abc", "x"), ("b", "xyz")]
    assert "Keeping 2, and dropping 3 pairs of training" in caplog.text


def test_a_repeated_source_is_never_on_both_sides(tmp_path):
    inputs = paired_text_files(*write_pairs(tmp_path, ENGLISH * 2, GERMAN + GERMAN[::-1]))
    training, held_out = ([source for source, _ in texts_of(data)] for data in (inputs.train_data, inputs.eval_data))
    assert sorted(training + held_out) == sorted(ENGLISH * 2)
    assert 0 < len(held_out) < 40
    assert not set(training) & set(held_out)


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (GERMAN[1:], {}, "has 84 lines, and .* 83, so they are not aligned"),
        (["x" * 300_000, *GERMAN[1:]], {}, "a line of over 262,144 characters"),
        (GERMAN, {"max_length": 2}, "no pairs for training, after dropping .* raise max_length"),
        (GERMAN, {"bucket_boundaries": [8]}, "the last of bucket_boundaries is 8"),
        (GERMAN, {"eval_source_paths": "test.en"}, "eval_source_paths has 1 files, and eval_target_paths 0"),
        (GERMAN, {"tokenizer": lowercasing_words(), "n_reserved_ids": 0}, "stands for padding or the end"),
    ],
)
def test_files_that_cannot_be_paired_are_refused(tmp_path, targets, options, message):
    with pytest.raises(UsageError, match=message):
        paired_text_files(*write_pairs(tmp_path, targets=targets), **options)


def pairs(end=(1,)):
    rng = np.random.default_rng(0)
    return [(source, np.array([*source[::2], *end])) for source in (rng.integers(2, 7, n % 6 + 1) for n in range(24))]


def padded(sequences, length):
    return np.array([np.pad(sequence, (0, length - len(sequence))) for sequence in sequences])


def trax_batches():
    for start, size, length in [(0, 16, 8), (16, 8, 32)]:
        sources, targets = (padded(side, length) for side in zip(*pairs()[start : start + size], strict=True))
        yield sources, targets, (targets != 0).astype("f")


def test_traxs_padded_batches_train_as_their_examples_do(tmp_path):
    for name, stream in [("batches", trax_batches), ("examples", lambda: iter(pairs()))]:
        loop = supervised.train(tmp_path / name, tiny_transformer(7), Inputs(stream, stream), steps=3, random_seed=0)
    model, other = (traxel.load_model(tmp_path / name) for name in ("batches", "examples"))
    np.testing.assert_equal(model.weights, other.weights)
    sources, targets = (padded(side, 6) for side in zip(*pairs(), strict=True))
    losses = supervised.cross_entropy(model((sources, targets)), targets)[targets != 0]
    assert loop.history.get("eval", "metrics/loss")[-1][1] == pytest.approx(float(losses.mean()), rel=1e-5)


def test_a_metric_of_ones_own_gets_tokens_without_the_end(tmp_path):
    seen = []

    @supervised.decoded_metric
    def n_outputs(outputs, references):
        seen[:] = outputs, references
        return len(outputs)

    data = Pipeline(pairs(), teacher_forcing=True, bucket_boundaries=(4, 8))
    supervised.train(
        tmp_path, OwnEncoderDecoder(7), Inputs(data, data, eval_batch_size=5), metrics=[n_outputs], steps=1
    )
    assert seen[1] == [target[:-1].tolist() for _, target in pairs()]
    assert seen[0] == traxel.load_model(tmp_path).sample([source for source, _ in pairs()])
    assert traxel.load_model(tmp_path).evaluate(pairs(), [n_outputs]) == {"n_outputs": 24}


class Padded(linen.Module):
    """Says how long its input is, 20 times over, and masks its target's padding as Flax's examples do."""

    @linen.compact
    def __call__(self, pair):
        tokens = jnp.where(jnp.arange(pair[1].shape[1]) < 20, pair[0].shape[1] // 8, 1)[None] * (pair[1] != 0)
        return self.param("scale", linen.initializers.ones, ()) * jax.nn.one_hot(tokens, 7)


def test_a_model_of_ones_own_decodes_with_the_padding_of_training_and_to_the_longest_target(tmp_path, caplog):
    sorted_by_length = [([3], [3, 1])] * 40 + [([3], [3] * 20 + [1])]
    data = Pipeline(sorted_by_length, teacher_forcing=True)
    supervised.train(tmp_path, Padded(), Inputs(data), steps=0)
    assert traxel.load_model(tmp_path).sample([[3], [3] * 17]) == [[2] * 16 + [4] * 4, [4] * 20]
    assert not caplog.text
    traxel.load_model(tmp_path).sample([3], end_token=6)
    assert "1 outputs were cut before they ended" in caplog.text


def test_the_buckets_of_text_end_at_the_models_length(tmp_path):
    inputs = paired_text_files(*write_pairs(tmp_path), eval_fraction=0)
    supervised.train(tmp_path / "run", tiny_transformer(258, max_len=24), inputs, steps=0)
    assert record_of(tmp_path / "run")["blueprint"]["pairs"] == {"buckets": [16, 24], "end_token": 1}


@pytest.mark.parametrize("arguments", [("a b", "a b"), (["a b"], [["a b", "c"]]), (["a", "b"], ["a"])])
def test_bleu_refuses_what_is_no_list_of_one_reference_each(arguments):
    with pytest.raises(UsageError, match="for each"):
        supervised.bleu(*arguments)


class Peeking(linen.Module):
    @linen.compact
    def __call__(self, pair):
        return linen.Embed(7, 7)(pair[1])


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (Peeking(), Pipeline(pairs(), teacher_forcing=True), {}, "sees the token that it is to predict"),
        (tiny_transformer(6, 7), pairs(), {}, "has token 6, but input_vocab_size is 6"),
        (tiny_transformer(7, max_len=4), pairs(), {}, "has length 5, and the last of bucket_boundaries is 4"),
        (tiny_transformer(7), list(trax_batches()) * 2, {}, "set a Pipeline's is_batched"),
        (tiny_transformer(7), pairs(end=()), {"metrics": [supervised.bleu]}, "decodes up to an end token"),
        (tiny_transformer(7), pairs(), {"loss_fn": supervised.bleu}, "only for evaluation"),
        (tiny_lm(), (np.ones((4, 4), int),) * 2, {"metrics": [supervised.bleu]}, "is for an encoder-decoder"),
    ],
)
def test_what_cannot_train_is_refused(model, data, options, message):
    with pytest.raises(UsageError, match=message):
        supervised.train(None, model, Inputs(data, data), steps=1, **options)


def test_text_and_pairs_are_not_mistaken_for_each_other(tmp_path):
    source, target = write_pairs(tmp_path)
    with pytest.raises(UsageError, match="needs pairs"):
        supervised.train(None, tiny_transformer(258), supervised.text_files(source, 16))
    for inputs in [supervised.text_files(source, 16), paired_text_files(source, target)]:
        with pytest.raises(UsageError, match="Give eval_fraction to the function that makes them"):
            supervised.train(None, tiny_lm(), Inputs(inputs.train_data, eval_fraction=0.5))


def test_the_strings_to_reverse_are_held_out():
    inputs = supervised.reversed_strings(6)
    training, held_out = texts_of(inputs.train_data), texts_of(inputs.eval_data)
    assert len(set(held_out)) == 1000
    assert not set(training) & set(held_out)
    assert all(source == target[::-1] for source, target in held_out)
    assert {len(source) for source, _ in training} == {1, 2, 3, 4, 5, 6}
