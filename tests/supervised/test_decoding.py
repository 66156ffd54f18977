import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from scipy.special import log_softmax

import traxel
from tests.support.networks import OwnEncoderDecoder, tiny_lm, tiny_transformer
from traxel import UsageError, supervised
from traxel.models import RNNLM
from traxel.models.sequence.language_model import shift_right
from traxel.supervised.decoding.search import Sequences, beam_search

N_TOKENS, END, LENGTH = 4, 1, 8
PROMPTS = [[2], [3, 1, 2], [2, 3], [3, 3, 2, 2]]


class Counting(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        return linen.Dense(N_TOKENS)(linen.Embed(N_TOKENS, 6)(shift_right(tokens)).cumsum(axis=1))


MODELS = {
    "transformer_lm": tiny_lm(N_TOKENS),
    "rnn": RNNLM(N_TOKENS, 8, 1),
    "own_lm": Counting(),
    "transformer": tiny_transformer(N_TOKENS),
    "own_encoder_decoder": OwnEncoderDecoder(N_TOKENS),
}


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    """Returns a model with random weights, and a function from a prompt and outputs to their log-probabilities."""
    is_lm, folder = request.param in ("transformer_lm", "rnn", "own_lm"), tmp_path_factory.mktemp("run")
    tokens = np.array([[2] * (LENGTH - 1) + [END]])
    data = supervised.Pipeline((tokens, tokens), teacher_forcing=not is_lm, bucket_boundaries=() if is_lm else LENGTH)
    supervised.Loop(MODELS[request.param], supervised.TrainTask(data), output_dir=folder, random_seed=0).close()
    model, rng = traxel.load_model(folder), np.random.default_rng(0)
    model = model.with_weights({name: x + 0.3 * rng.normal(size=x.shape) for name, x in model.weights.items()})

    def log_probabilities(prompt, outputs):
        padded = lambda rows: np.array([[*row, *[0] * (LENGTH - len(row))] for row in rows])  # noqa: E731
        if is_lm:
            logits = model(padded([[*prompt, *output] for output in outputs]))[:, len(prompt) :]
        else:
            logits = model((padded([prompt] * len(outputs)), padded(outputs)))
        return log_softmax(logits.astype(float), axis=-1)

    return model, log_probabilities


def without_end(output):
    return list(itertools.takewhile(lambda token: token != END, output))


def test_a_wide_beam_equals_exhaustive_search(case):
    model, log_probabilities = case
    others = [token for token in range(N_TOKENS) if token != END]
    outputs = [(*start, END) for n in range(4) for start in itertools.product(others, repeat=n)]
    outputs += itertools.product(others, repeat=4)
    totals = [
        np.array([each[range(len(output)), output].sum() for output, each in zip(outputs, table, strict=True)])
        for table in map(functools.partial(log_probabilities, outputs=outputs), PROMPTS)
    ]
    for penalty in (0, 1, 2):
        best = [without_end(outputs[np.argmax(each / np.array([*map(len, outputs)]) ** penalty)]) for each in totals]
        assert model.sample(PROMPTS, n_tokens=4, n_beams=4 * 27, length_penalty=penalty, end_token=END) == best


def search_a_chain(chain, n_beams, limit):
    """Row n has the probabilities after token n."""
    prompts = Sequences(jnp.zeros((1, limit), int), jnp.zeros(1, int), jnp.array([limit]))
    step = lambda tokens, at, cache: (jnp.log(jnp.array(chain))[shift_right(tokens)[:, at]], cache)  # noqa: E731
    found = jax.jit(lambda: beam_search(step, (), jnp.int32(0), prompts, END, n_beams, 1.0))()
    return found.tokens[0, : found.end[0]].tolist()


def test_a_second_beam_finds_what_greedy_decoding_misses():
    chain = [[0, 0, 0.6, 0.4], [0, 1, 0, 0], [0.3, 0.4, 0.3, 0], [0.1, 0.9, 0, 0]]
    assert [search_a_chain(chain, n_beams, 4) for n_beams in (1, 2)] == [[2], [3]]


def test_unlikely_endings_do_not_stop_the_best_beam():
    chain = 0.99 * np.eye(6)[[2, 1, 3, 4, 5, 1]] + 0.01 * np.eye(6)[END]
    assert search_a_chain(chain, 2, 8) == [2, 3, 4, 5]


def test_greedy_decoding_and_one_beam_take_the_likeliest_token(case):
    model, log_probabilities = case
    greedy = [[] for _ in PROMPTS]
    for at, (prompt, output) in itertools.product(range(4), zip(PROMPTS, greedy, strict=True)):
        output.append(int(log_probabilities(prompt, [output])[0, at].argmax()))
    for end_token in range(N_TOKENS):
        expected = [output[: [*output, end_token].index(end_token)] for output in greedy]
        assert model.sample(PROMPTS, n_tokens=4, temperature=0, end_token=end_token) == expected
        assert model.sample(PROMPTS, n_tokens=4, n_beams=1, end_token=end_token, length_penalty=0) == expected


def test_each_prompt_has_its_own_noise_whatever_the_batch_size(case):
    model, _ = case
    draw = functools.partial(model.sample, [[2, 3]] * 7, n_tokens=5, temperature=3, seed=4)
    assert draw(batch_size=4) == draw(batch_size=1)
    assert len(set(map(tuple, draw(batch_size=4)))) > 3


@pytest.mark.parametrize("case", ["transformer"], indirect=True)
@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([2], {"n_beams": 2, "temperature": 0.5}, "temperature would be ignored"),
        ([2], {"length_penalty": 0}, "without beam search"),
        ([2], {"seed": 3}, "greedy by default"),
        ([2], {"end_token": 4}, "knows only those below 4"),
        ([2], {"end_token": "."}, "as a number"),
        ([2], {"n_tokens": 33}, "the model takes 32"),
        ([2], {"n_beams": 10**8}, "Lower batch_size or n_beams"),
        ([[2], [2] * 33], {}, "Prompt 1 has 33 tokens"),
        ([[2], []], {}, "needs a source"),
        ([4], {}, "has token 4"),
    ],
)
def test_what_cannot_be_decoded_is_refused(case, prompt, options, message):
    with pytest.raises(UsageError, match=message):
        case[0].sample(prompt, **options)


def test_the_transformer_equals_a_plain_implementation():
    module, source, target = tiny_transformer(7, 5), np.array([4, 6, 2]), np.array([3, 1, 4, 2])
    pair = np.pad(source, (0, 5))[None], target[None]
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(module.init, jax.random.key(0), pair)
    variables = jax.tree.map(lambda leaf: 0.5 * rng.normal(size=leaf.shape).astype("f"), shapes)
    w = variables["params"]

    def dense(x, layer):
        return x @ layer["kernel"] + layer["bias"]

    def norm(x, layer):
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-6) * layer["scale"] + layer["bias"]

    def attend(x, memory, layer, mask=0):
        parts = dense(x, layer["query"]), dense(memory, layer["key"]), dense(memory, layer["value"])
        heads = zip(*(np.split(part, module.n_heads, axis=1) for part in parts), strict=True)
        mixed = [np.exp(log_softmax(q @ k.T / q.shape[1] ** 0.5 + mask, axis=1)) @ v for q, k, v in heads]
        return dense(np.hstack(mixed), layer["output"])

    def stack(x, layers, memory=None, mask=0):
        x, block = x + layers["positions"][: len(x)], layers["block_0"]
        x = x + attend(*[norm(x, block["attention_norm"])] * 2, block["attention"], mask)
        if memory is not None:
            x = x + attend(norm(x, block["cross_attention_norm"]), memory, block["cross_attention"])
        x = x + dense(np.maximum(dense(norm(x, block["dense_norm"]), block["dense_0"]), 0), block["dense_1"])
        return norm(x, layers["norm"])

    encoded = stack(w["embedding"]["embedding"][source], w["encoder"])
    shifted = w["target_embedding"]["embedding"][[0, *target[:-1]]]
    expected = dense(stack(shifted, w["decoder"], encoded, np.triu(np.full((4, 4), -np.inf), 1)), w["head"])
    np.testing.assert_allclose(jax.jit(module.apply)(variables, pair)[0], expected, atol=1e-4)
