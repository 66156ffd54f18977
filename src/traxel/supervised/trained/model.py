"""A supervised run's model, loaded for use."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from traxel.errors import UsageError
from traxel.inference.network_specs import rebuild_module
from traxel.inference.run_kinds import refuse_custom
from traxel.inference.trained import Trained, as_array
from traxel.models import Transformer
from traxel.models.adapters import as_model
from traxel.models.model import Tree
from traxel.models.sequence.language_model import LanguageModel
from traxel.seeds import derive_key
from traxel.settings import signatures
from traxel.settings.checks import PathLike
from traxel.settings.documentation import documented
from traxel.settings.flat import flat_settings, typed_as
from traxel.supervised.data.batch import Origin, refuse_raw_pixels
from traxel.supervised.data.described import description_of
from traxel.supervised.data.labeled_data import Expected
from traxel.supervised.data.sources.column_order import in_order
from traxel.supervised.data.sources.rows import without_frames
from traxel.supervised.data.text.codecs import codec_from_plain
from traxel.supervised.decoding.decoder import Decoder
from traxel.supervised.decoding.settings import SampleSettings
from traxel.supervised.evaluation import Evaluation, Measurement
from traxel.supervised.metrics.per_example import stock_loss_from_plain
from traxel.supervised.model_check import ModelCheck, check_vocabulary
from traxel.supervised.tasks import EvalTask
from traxel.supervised.trained.sampler import Sampler
from traxel.trainer.checkpoints.finding import find_weights
from traxel.trainer.checkpoints.format.checkpoint import Checkpoint
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.state import Learner


class TrainedModel(Trained):
    """A trained model, as `load_model` returns it. Call it with a batch of inputs to get its outputs."""

    def __init__(self, checkpoint: Checkpoint, model: Any = None) -> None:
        self._module, self._example = (
            rebuild_module(checkpoint.network_spec["network"], model),
            checkpoint.network_spec["example"],
        )
        self._columns = checkpoint.network_spec.get("columns")
        self._pairs = checkpoint.network_spec.get("pairs")
        self._model = as_model(self._module)
        self._predict = jax.jit(self._infer)
        super().__init__(checkpoint, model, lambda key: self._model.init(key, self._example))

    def __call__(self, inputs: Tree) -> Tree:
        """Returns the model's outputs, in evaluation mode.

        Args:
          inputs (array | pytree): A batch of inputs.
        """
        return jax.device_get(self._predict(*self._network, self._to_batch(inputs)))

    def apply(self, weights: Mapping[str, Any], inputs: Tree) -> Tree:
        """Returns the outputs for these weights. It is the pure form of a call, for `jax.grad` and `jax.jit`.

        Args:
          weights: Arrays by name. Those that are left out keep their trained values.
          inputs (array | pytree): A batch of inputs.
        """
        return self._infer(self._as_tree(weights), self._state, self._to_batch(inputs))

    @documented(EvalTask)
    def evaluate(
        self,
        labeled_data: Any,
        metrics: Any = None,
        batch_size: int = EvalTask.batch_size,
        n_eval_batches: int | None = None,
    ) -> dict[str, Any]:
        """Returns each metric's exact value over some data, by name. That of `confusion_matrix` is an array.

        Args:
          metrics (list | dict | None): Functions of (outputs, targets). None means the run's loss, and for a classifier
            the accuracy.
        """
        measured = self.measure(labeled_data, metrics, batch_size, n_eval_batches)
        return measured.metrics | measured.matrices

    def measure(self, labeled_data: Any, metrics: Any, batch_size: int, n_eval_batches: int | None) -> Measurement:
        """As `evaluate`, with the number of examples."""
        if metrics is None:
            metrics = description_of(labeled_data).default_metrics(self._stock_loss())
        devices, task = Devices(), EvalTask(labeled_data, metrics, batch_size, n_eval_batches)
        expected = Expected.by(self._module, self._columns, self._pairs["buckets"] if self._pairs else ())
        evaluation = Evaluation.open("the evaluation data", self._model, task, devices, expected)
        if (
            (codec := evaluation.examples.description.codec)
            and self._codec
            and codec.to_plain() != self._checkpoint.network_spec["codec"]
        ):
            raise UsageError("This text went through another tokenizer than that of training. Read it with the same.")
        learner = devices.place(Learner(*self._network, ()))
        evaluation.check(ModelCheck(self._module, self._model, self._example), learner)
        return evaluation.run(learner, derive_key(self.settings["random_seed"], "evaluation", self.training_step))

    @documented()
    @typed_as(signatures.TrainedModel_sample)
    @flat_settings
    def sample(self, prompt: Any = "", *, sampling: SampleSettings) -> Any:
        """Returns what a language model generates after a prompt, or an encoder-decoder from a source.

        It gives text for text, tokens for tokens, and a list of either for a list.

        Args:
          prompt (str | list[int] | list): Text or a sequence of tokens, or a batch of them in any lengths.
        """
        return self._sampler.sample(self._network, prompt, sampling)

    def start(self, batch_size: int, length: int) -> Tree:
        """Returns a stock language model's empty cache, for decoding of your own with `extend`.

        Args:
          batch_size: How many sequences it holds.
          length: How many tokens each has room for.
        """
        return self._call_language_model("start", batch_size, length)

    def extend(self, tokens: Any, cache: Tree) -> tuple[Any, Tree]:
        """Reads more tokens, and returns the logits for the one after each, and the new cache. It is pure.

        Args:
          tokens (array): The next tokens, as [batch, time]. A sequence's first is 0.
          cache (pytree): What `start` or the last call returned.
        """
        return self._call_language_model("extend", jax.numpy.asarray(tokens), cache)

    def _call_language_model(self, method: str, *arguments: Any) -> Any:
        if not isinstance(self._module, LanguageModel):
            raise UsageError(
                f"Only RNNLM and TransformerLM have a cache to {method}. Call the model on whole sequences."
            )
        return self._module.apply({"params": self._network[0]}, *arguments, method=method)

    def _stock_loss(self) -> Any:
        if not (plain := self._checkpoint.network_spec["loss"]):
            raise UsageError("The run's loss is your own, or unknown. Pass it among `metrics`.")
        return stock_loss_from_plain(plain)

    @functools.cached_property
    def _codec(self) -> Any:
        return (plain := self._checkpoint.network_spec["codec"]) and codec_from_plain(plain)

    @functools.cached_property
    def _sampler(self) -> Sampler:
        tokens = self._example[1] if self._pairs else self._example
        outputs = jax.eval_shape(self._infer, *self._network, self._example)
        takes_tokens = isinstance(tokens, np.ndarray) and tokens.ndim == 2 and tokens.dtype.kind in "iu"
        if not takes_tokens or getattr(outputs, "shape", ())[:-1] != tokens.shape:
            raise UsageError(
                "Only a language model or an encoder-decoder can be sampled: one that gives logits for each token."
            )
        if not isinstance(self._module, LanguageModel | Transformer):
            ModelCheck(self._module, self._model, self._example).check_is_causal(Learner(*self._network, ()))
        vocab_size = self._codec.vocab_size if self._codec else outputs.shape[-1]
        decoder = Decoder(
            self._module, self._model, vocab_size, tokens.shape[1], self._pairs["buckets"] if self._pairs else ()
        )
        return Sampler(decoder, tokens.dtype, self._codec, self._pairs)

    def _infer(self, weights: Tree, state: Tree, inputs: Tree) -> Tree:
        return self._model.apply(weights, state, inputs, jax.random.key(0), False)[0]

    def _to_batch(self, inputs: Tree) -> Tree:
        inputs = without_frames(in_order("the inputs", inputs, self._columns), self._example)
        structure: Any = jax.tree.structure(self._example)
        try:
            parts = structure.flatten_up_to(inputs)
        except ValueError as error:
            raise UsageError(f"The model takes inputs nested as {jax.tree.map(np.shape, self._example)}.") from error
        takes_any_length = self._checkpoint.network_spec["takes_any_length"]
        leaves = [_conform(*pair, takes_any_length) for pair in zip(jax.tree.leaves(self._example), parts, strict=True)]
        check_vocabulary(self._module, leaves, Origin("the inputs", range(len(leaves[0]))))
        if len(sizes := {leaf.shape[0] for leaf in leaves}) > 1:
            raise UsageError(f"The parts of the inputs must be equally long, but have lengths {sorted(sizes)}.")
        return jax.tree.unflatten(structure, leaves)

    def _example_inputs(self) -> dict[str, Tree]:
        return {"inputs": self._example}

    def _outputs(self, weights: Tree, **inputs: Tree) -> dict[str, Tree]:
        return {"outputs": self._infer(weights, self._state, inputs["inputs"])}


def load_model(path: PathLike, model: Any = None, *, step: int | str = "latest") -> TrainedModel:
    """Returns a supervised run's model. It needs no gin file or data, and writes nothing.

    Args:
      path: A run's folder, a snapshot, a folder of snapshots, a kept checkpoint, or a `model.pkl`.
      model (module | Callable | None): The source of your own network, to use in place of the export that the run
        stored.
      step: Which weights to load: 'latest', 'best', or a step that has a checkpoint or a snapshot. 'best' is the
        checkpoint of `checkpoint_highest` or `checkpoint_lowest`; with both, say 'highest' or 'lowest'. With neither,
        it is the weights that had the best evaluation.
    """
    checkpoint = find_weights(path, step)
    refuse_custom(checkpoint, path)
    if checkpoint.network_spec["kind"] != "model":
        raise UsageError(f"{path} holds a policy. Open it with traxel.load_policy.")
    return TrainedModel(checkpoint, model)


def _conform(example: Any, given: Any, takes_any_length: bool) -> Any:
    wanted = f"The model takes a batch of inputs of shape {example.shape[1:]} and type {example.dtype}"
    try:
        batch = as_array(given)
        with np.errstate(all="ignore"):
            converted = batch.astype(example.dtype)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{wanted}, but got something else ({error}).") from error
    refuse_raw_pixels("this batch", batch, example)
    n_free_axes = 2 if takes_any_length else 1
    if batch.ndim != example.ndim or batch.shape[n_free_axes:] != example.shape[n_free_axes:]:
        raise UsageError(f"{wanted}, but got shape {batch.shape}. For one example, add a leading axis.")
    if 0 in batch.shape[:n_free_axes]:
        raise UsageError(f"{wanted}, but the batch is empty. Give at least one example.")
    if example.dtype.kind in "biu" and isinstance(batch, np.ndarray) and not np.array_equal(converted, batch):
        raise UsageError(f"{wanted}, but got {batch[converted != batch][0]}. Give them as they were in training.")
    return converted
