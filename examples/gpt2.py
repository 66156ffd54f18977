"""Fine-tunes GPT-2 on a text file, whole or with LoRA (Hu et al., 2021). It needs no PyTorch.

The model is distilbert/distilgpt2 (Apache-2.0), which Hugging Face distilled from OpenAI's GPT-2.

    python examples/gpt2.py book.txt runs/gpt2 --lora_rank=8
    traxel sample runs/gpt2 --prompt="Once" --n_tokens=20
"""

import argparse
import functools
import logging
import re

import jax
import jax.numpy as jnp
import optax
from flax import linen
from huggingface_hub import hf_hub_download

from traxel import supervised, trainer

REPOSITORY = "distilbert/distilgpt2"
END_OF_TEXT = 50256

LayerNorm = functools.partial(linen.LayerNorm, epsilon=1e-5)


class LoRA(linen.Module):
    """A change of low rank to a linear layer. It starts at zero."""

    n_outputs: int
    rank: int

    @linen.compact
    def __call__(self, x):
        uniform = linen.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        narrow = linen.Dense(self.rank, use_bias=False, kernel_init=uniform, name="a")(x)
        return linen.Dense(self.n_outputs, use_bias=False, kernel_init=linen.initializers.zeros, name="b")(narrow)


class Block(linen.Module):
    n_heads: int
    lora_rank: int

    @linen.compact
    def __call__(self, x):
        width, normed = x.shape[-1], LayerNorm(name="ln_1")(x)
        projected = linen.Dense(3 * width, name="attn_c_attn")(normed)
        if self.lora_rank:
            projected += LoRA(3 * width, self.lora_rank, name="lora")(normed)
        queries, keys, values = jnp.split(projected.reshape(*x.shape[:2], 3 * self.n_heads, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
        x = x + linen.Dense(width, name="attn_c_proj")(attended.reshape(x.shape))
        wide = linen.Dense(4 * width, name="mlp_c_fc")(LayerNorm(name="ln_2")(x))
        return x + linen.Dense(width, name="mlp_c_proj")(linen.gelu(wide, approximate=True))


class GPT2(linen.Module):
    """Gives the logits for each token from those before it. The sizes are distilgpt2's; gpt2 has 12 layers."""

    lora_rank: int = 0
    n_layers: int = 6
    width: int = 768
    n_heads: int = 12

    @linen.compact
    def __call__(self, tokens):
        shifted = jnp.pad(tokens, [(0, 0), (1, 0)], constant_values=END_OF_TEXT)[:, :-1]
        embed = linen.Embed(END_OF_TEXT + 1, self.width, name="wte")
        x = embed(shifted) + linen.Embed(1024, self.width, name="wpe")(jnp.arange(tokens.shape[1])[None])
        for index in range(self.n_layers):
            x = Block(self.n_heads, self.lora_rank, name=f"h_{index}")(x)
        return embed.attend(LayerNorm(name="ln_f")(x))


def from_transformers(arrays):
    """Turns "transformer.h.0.mlp.c_fc.weight" into "h_0/mlp_c_fc/kernel". GPT-2 stores its kernels as Flax does."""
    mapped = {}
    for name, array in arrays.items():
        layer, _, part = name.removeprefix("transformer.").rpartition(".")
        if layer.endswith(".attn") or layer == "lm_head":  # The causal mask, and a copy of the embedding.
            continue
        if part == "weight":
            part = "embedding" if layer in ("wte", "wpe") else "scale" if array.ndim == 1 else "kernel"
        layer = re.sub(r"^h\.(\d+)\.", r"h_\1/", layer).replace(".", "_")
        mapped[f"{layer}/{part}"] = array
    return mapped


def adam_for_lora(learning_rate):
    """Keeps no moments for the frozen weights, which would be two thirds of the memory and of each checkpoint."""

    def is_lora(weights):
        return jax.tree.map_with_path(lambda path, _: "lora" in jax.tree_util.keystr(path), weights)

    return optax.masked(optax.adam(learning_rate), is_lora)


def fine_tune(text_path, output_dir, steps=200, lora_rank=0, length=64, batch_size=4, **settings):
    tokenizer = hf_hub_download(REPOSITORY, "tokenizer.json")
    if lora_rank:
        settings |= {"init_prefixes": "!*/lora", "frozen_weights": "!*/lora", "optimizer": adam_for_lora}
    return supervised.train(
        output_dir,
        GPT2(lora_rank),
        supervised.text_files(text_path, length, batch_size, tokenizer),
        init_checkpoint=hf_hub_download(REPOSITORY, "model.safetensors"),
        init_mapping=from_transformers,
        lr_schedule_fn=trainer.cosine_decay(2e-3 if lora_rank else 1e-4, max(steps, 1), warmup_steps=steps // 10),
        max_gradient_norm=1,
        metrics={"loss": supervised.cross_entropy, "perplexity": supervised.perplexity},
        steps=steps,
        **settings,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 on a text file.")
    parser.add_argument("text_path")
    parser.add_argument("output_dir")
    for flag in ("steps", "lora_rank", "length", "batch_size", "random_seed"):
        parser.add_argument(f"--{flag}", type=int, default=argparse.SUPPRESS)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("traxel").setLevel(logging.INFO)
    for step, loss in fine_tune(**vars(parser.parse_args())).history.get("eval", "metrics/loss"):
        print(f"Held-out loss at step {step}: {loss:.3f}")
