import codecs
import gzip
import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers
from flax import linen

import traxel
from tests.support.networks import tiny_lm
from tests.support.runs import assert_identical, small_loop
from traxel import UsageError, supervised
from traxel.cli.main import main
from traxel.models import RNNLM
from traxel.models.sequence.language_model import shift_right

TEXT = "naïve owls\n" * 40


def train_on(path, model, steps=0, **options):
    inputs = supervised.text_files(path, **{"length": 16, "batch_size": 8} | options)
    supervised.train(path.parent / "run", model, inputs, lr_schedule_fn=0.02, steps=steps, random_seed=0)
    return path.parent / "run"


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    return tmp_path / "book.txt"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        gzip.compress(TEXT.encode()),
    ],
    ids=["windows", "old-mac", "gzip"],
)
def test_text_as_people_save_it_equals_clean_text(book, saved):
    clean = supervised.text_files(book, 16)
    book.write_bytes(saved)
    other = supervised.text_files(book.parent, 16)
    assert_identical([*other.train_data, *other.eval_data], [*clean.train_data, *clean.eval_data])


def test_each_held_out_token_counts_once_and_is_not_trained_on(book):
    book.write_text("abcdefghij")
    inputs = supervised.text_files(book, 3, eval_fraction=0.4)
    windows, _, is_real = inputs.eval_data
    assert (list(map(bytes, inputs.train_data[0])), bytes(windows[is_real])) == (
        [b"abc", b"bcd", b"cde", b"def"],
        b"ghij",
    )


class Bigram(linen.Module):
    shifts: bool = True

    @linen.compact
    def __call__(self, tokens):
        return 20 * linen.Embed(256, 256)(shift_right(tokens) if self.shifts else tokens)


@pytest.mark.parametrize(
    "model", [tiny_lm(), RNNLM(256, 16, 1, dropout=0), Bigram()], ids=["transformer", "lstm", "own"]
)
def test_a_model_learns_a_text_and_goes_on_beyond_its_window(book, model, capsys):
    run = train_on(book, model, steps=120)
    assert main(["sample", str(run), "--prompt=owls\nnaï", "--n_tokens=44", "--temperature=0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["continuation"] == "ve owls\n" + "naïve owls\n" * 3


def test_samples_follow_the_models_probabilities(tmp_path):
    constant = (
        lambda key, x: np.log([0.6, 0.3, 0.1]).astype("f"),
        lambda weights, x: 0 * x[..., None] + weights[None, None],
    )
    tokens = np.zeros((1, 500), int)
    supervised.train(tmp_path, constant, supervised.Inputs((tokens, tokens)), lr_schedule_fn=0, steps=1)
    model = traxel.load_model(tmp_path)
    for options, shares in [({}, [6, 3, 1]), ({"temperature": 0.5}, [36, 9, 1]), ({"top_k": 2}, [6, 3, 0])]:
        counts = np.bincount(model.sample([2], n_tokens=4000, **options), minlength=3)
        np.testing.assert_allclose(counts / 4000, np.divide(shares, sum(shares)), atol=0.025)
    assert model.sample(seed=1) == model.sample(seed=1) != model.sample(seed=2)


def test_a_tokenizer_travels_with_the_checkpoint(book):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "naïve": 1, "owls": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.truncation = tokenizers.Truncation(4)
    tokenizer.save(str(path := book.parent / "tokenizer.json"))
    model = traxel.load_model(train_on(book, tiny_lm(3), steps=30, tokenizer=path))
    path.unlink()
    assert model.sample("owls naïve", n_tokens=3, temperature=0) == " owls naïve owls"
    assert model([[1, 2, 1]]).shape == (1, 3, 3)
    with pytest.raises(UsageError, match="Example 0 of the inputs has token 3"):
        model([[1, 3]])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (tiny_lm(128), {}, "Set its vocab_size to 256"),
        (tiny_lm(max_len=8), {}, "max_len is 8, but a sequence has length 16"),
        (Bigram(shifts=False), {}, "sees the token that it is to predict"),
        (tiny_lm(), {"length": 500}, "Give more text"),
        (tiny_lm(), {"length": 10**12}, "Give more text"),
        (tiny_lm(), {"encoding": "ascii"}, "Cannot read .*book.txt as ascii"),
    ],
)
def test_what_cannot_work_is_refused(book, model, options, message):
    with pytest.raises(UsageError, match=message):
        train_on(book, model, **options)


def test_a_classifier_cannot_be_sampled(tmp_path):
    with small_loop(tmp_path) as loop:
        loop.run(1)
    with pytest.raises(UsageError, match="Only a language model"):
        traxel.load_model(tmp_path).sample("a")


def test_a_loaded_model_decodes_through_its_cache(book):
    model, tokens = traxel.load_model(train_on(book, tiny_lm(), steps=1)), np.array([[0, 5, 9]])
    logits, _ = jax.jit(model.extend)(tokens, model.start(1, 8))
    np.testing.assert_allclose(logits, model([[5, 9, 0]]), atol=1e-5)


def test_held_out_text_is_never_trained_on(book):
    shutil.copytree(book.parent, book.parent / ".ipynb_checkpoints")
    assert len(supervised.text_files(book.parent, 1, eval_fraction=0).train_data[0]) == len(TEXT.encode())
    with pytest.raises(UsageError, match="among both paths and eval_paths"):
        supervised.text_files(book.parent, eval_paths=book)
