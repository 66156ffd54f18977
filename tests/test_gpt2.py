"""The example fine-tunes the real distilgpt2, which is downloaded."""

import jax
import numpy as np
import pytest
from flax import traverse_util

import traxel
from examples import gpt2
from tests.support.runs import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

# From transformers 5.27.1, for "<|endoftext|>Alan Turing was a": the logits of three tokens at each position.
PROMPT, SOME_TOKENS = [36235, 39141, 373, 257], [0, 262, 50256]
LOGITS = [
    [-32.8782, -29.9769, -32.0607],
    [-56.2370, -54.2200, -56.5464],
    [-54.5914, -52.9990, -54.3277],
    [-67.3940, -56.1800, -68.9865],
]


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_it_starts_as_transformers_has_it_and_learns(tmp_path, lora_rank):
    (text := tmp_path / "licence.txt").write_text((REPOSITORY / "LICENSE").read_text().split("1. Def")[0] * 10)
    run, first = tmp_path / "run", {}

    class KeepsTheStart(traxel.trainer.TrainingStepCallback):
        def on_run_begin(self, final_step):
            first.update(jax.tree.map(np.array, traverse_util.flatten_dict(self.loop.weights, sep="/")))

    options = {"length": 16, "batch_size": 2, "random_seed": 0, "callbacks": [KeepsTheStart], "n_snapshots_to_keep": 0}
    loop = gpt2.fine_tune(text, run, 4, lora_rank, **options)
    (_, before), (_, after) = loop.history.get("eval", "metrics/loss")
    assert after < before

    model = traxel.load_model(run)
    changed = {name for name, array in model.weights.items() if not np.array_equal(array, first[name])}
    assert changed == {name for name in first if "lora" in name or not lora_rank}
    pretrained = model.with_weights(first)
    np.testing.assert_allclose(pretrained([PROMPT])[0][:, SOME_TOKENS], LOGITS, atol=1e-3, rtol=0)
    assert pretrained.sample("Alan Turing was a", n_tokens=5, temperature=0) == " brilliant mathematician, and he"
