"""The names that Trax has and Traxel lacks, each with what replaces it."""

from collections.abc import Collection
from typing import NamedTuple

PAGE = "docs/how-to/trax.md"

MODULES = ("trax.", "lr_schedules.", "tf_inputs.", "trainer_lib.")
"""How Trax's configs qualify its names."""


class Replacement(NamedTuple):
    """What to use for a name of Trax's.

    Attributes:
      names: One for each trainer that calls it differently. `Owner.name` is a setting that has moved to that owner.
      note: What else has changed, or with no names, why none is needed.
    """

    names: tuple[str, ...]
    note: str


def _use(*names: str, note: str = "") -> Replacement:
    return Replacement(names, note)


def _drop(why: str) -> Replacement:
    return Replacement((), why)


def _by_name(table: dict[str, Replacement]) -> dict[str, Replacement]:
    return {name: replacement for names, replacement in table.items() for name in names.split()}


_CALLED = "which takes a number or a schedule, in gin called: @multifactor()"

CLASSES_AND_FUNCTIONS = _by_name(
    {
        "Adam": _use("optax.adam"),
        "Adafactor": _use("optax.adafactor"),
        "RMSProp": _use("optax.rmsprop"),
        "SGD Momentum": _use("optax.sgd"),
        "CategoryCrossEntropy WeightedCategoryCrossEntropy CrossEntropyLoss": _use("cross_entropy"),
        "CategoryAccuracy WeightedCategoryAccuracy": _use("accuracy"),
        "L2Loss": _use("l2_loss"),
        "MultifactorSchedule": _use("multifactor", note="called, as @multifactor()"),
        "EvalAdjustingSchedule": _use("reduce_on_plateau", note="called, as @reduce_on_plateau()"),
        "PolicySchedule": _use("Controlled"),
        "constant": _drop("give the number itself as the learning rate"),
        "batcher batch_fn": _use("Inputs"),
        "data_streams": _drop("train.inputs takes @digits, @fashion_mnist, @text_files, or Inputs of your own"),
        "FilterByLength BucketByLength Tokenize AddLossWeights": _use(
            "paired_text_files", note="or a Pipeline with bucket_boundaries"
        ),
        "named_stream": _use("EvalTask", note="in train.additional_eval_tasks, with an export_prefix"),
        "PureMLP": _use("MLP"),
        "GRULM": _use("RNNLM", note="with rnn_cell = 'gru'"),
        "AtariCnn AtariCnnBody": _use("NatureCNN"),
        "Relu": _drop("an activation is text, such as 'relu'"),
        "TransformerEncoder Reformer ReformerLM Resnet50": _drop(
            "there is no stock model for it, but any Flax or Equinox module trains as it is"
        ),
        "LayerNorm": _drop("layers are Flax's, and take no bindings"),
        "backend num_devices debug_pipeline _jit_predict_fn _jit_update_fn": _drop("Traxel has nothing to set here"),
        "PPOJoint A2C A2CJoint PolicyGradient": _use("PPO"),
        "AwrTrainer AWRJoint LoopAWR SamplingAWR": _use("AWR"),
        "ExpertIteration": _use("BehaviorCloning", note="on recorded episodes"),
        "RLTask": _drop("the trainer takes the environment and its settings itself"),
        "PolicyAndValue Policy RawPolicy Value Quality": _drop("the trainer puts the heads on its model, such as @MLP"),
        "monte_carlo td_k td_lambda gae": _drop("PPO and AWR take lambda_, and DQN n_step_return"),
        "BoxSpaceSerializer": _drop("SerializedModel makes its serializers, from precision and observation_range"),
        "SerializedSequenceSimulatedEnvProblem": _drop("SimPLe simulates its world_model itself"),
    }
)

ARGUMENTS = _by_name(
    {
        # Supervised training
        "eval_steps": _use("max_timestep_eval", "n_eval_batches", "Inputs.n_eval_batches", "EvalTask.n_eval_batches"),
        "batch_size_per_device": _use("batch_size", "Inputs.batch_size", note="for all devices together"),
        "data_streams": _use("train_data", note="with eval_data, and bind train.inputs = @Inputs"),
        "train_stream": _use("train_data"),
        "eval_stream": _use("eval_data"),
        "train_eval_stream": _use("train.train_sample_size"),
        "dataset_name data_dir": _use("train.inputs", note="which takes @digits, @fashion_mnist or Inputs of your own"),
        "variable_shapes": _use("Pipeline.bucket_boundaries", note="if lengths vary"),
        "additional_eval_streams": _use("additional_eval_tasks"),
        "loss_layer": _use("loss_fn"),
        "loss_name": _drop("the loss is always logged as metrics/loss"),
        "metric_names": _use("metrics", note="as a dict from each name to its metric"),
        "lr_schedule": _use("learning_rate", "lr_schedule_fn", "actor_learning_rate", note=_CALLED),
        "controller nontrainable_param_map": _drop("any setting that takes a schedule takes a Controlled"),
        "n_steps_per_checkpoint": _use("train.eval_frequency", "Loop.eval_frequency", note="with save_every_steps"),
        "permanent_checkpoint_at": _use("checkpoint_at"),
        "permanent_checkpoints_at": _use("checkpoints_at"),
        "permanent_checkpoint_frequency n_steps_per_permanent_checkpoint": _use(
            "checkpoints_at", "Loop.checkpoints_at", note="or snapshot_every_steps for the weights alone"
        ),
        "checkpoint_high_metric": _use("checkpoint_highest"),
        "checkpoint_low_metric": _use("checkpoint_lowest"),
        "loss_chunk_size use_memory_efficient_trainer": _use("n_microbatches", "TrainTask.n_microbatches"),
        "n_weights_shards": _use("shard_weights"),
        "dropout_shared_axes": _drop("dropout draws a mask for every element"),
        "mode eval_model": _drop("there is one model, which is told whether it is training"),
        "use_loop custom_train_fn sample_batch save_graphs adasum": _drop("Traxel has nothing to set here"),
        # Models and optimizers
        "d_hidden n_hidden_layers n_output_classes": _use("layer_widths", note="whose last is the output's"),
        "flatten": _drop("MLP always flattens"),
        "clip_grad_norm": _use("train.max_gradient_norm", "PPO.max_gradient_norm"),
        "weight_decay_rate": _use("optax.adamw.weight_decay", note="which Optax multiplies by the learning rate"),
        "Adam.learning_rate Adafactor.learning_rate RMSProp.learning_rate SGD.learning_rate Momentum.learning_rate": (
            _use("train.lr_schedule_fn", "PPO.learning_rate")
        ),
        "mass": _use("momentum"),
        "RMSProp.gamma": _use("decay"),
        # Reinforcement learning
        "light_rl": _drop("there is one set of trainers"),
        "light_rl_trainer": _use("trainer_class"),
        "RLTask.env": _use("train_rl.env_name"),
        "RLTask.gamma": _use("PPO.gamma", "DQN.gamma", "AWR.gamma"),
        "RLTask.max_steps time_limit": _use("max_timestep", "PPO.max_timestep"),
        "RLTask.initial_trajectories": _use("DQN.min_replay_size", note="in steps, or prefill_dataset"),
        "task": _use("train_env", note="which takes the environment itself"),
        "num_stacked_frames": _use("len_history_for_policy", "PPO.len_history_for_policy"),
        "separate_eval": _drop("evaluation always plays its own episodes, and n_eval_episodes=0 turns it off"),
        "only_eval": _drop("run `traxel evaluate`"),
        "n_evals": _use("n_eval_episodes"),
        "timestep_to_np rendered_env resize resize_dims": _drop("wrap the environment; Atari's is wrapped for you"),
        "num_actions": _drop("Box actions need no bins"),
        "policy_and_value_model joint_model policy_model value_model value_body model_fn": _use("model"),
        "PolicyAndValue.body Policy.body Value.body Quality.body": _use("PPO.model", "DQN.model", "AWR.model"),
        "policy_and_value_optimizer policy_optimizer": _use("optimizer", "actor_optimizer"),
        "value_optimizer": _use("optimizer", "critic_optimizer"),
        "policy_lr_schedule": _use("learning_rate", "actor_learning_rate", note=_CALLED),
        "value_lr_schedule": _use("learning_rate", "critic_learning_rate", note=_CALLED),
        "policy_and_value_two_towers n_shared_layers": _use("two_towers"),
        "policy_and_value_vocab_size": _use("SerializedPolicy.vocab_size"),
        "epsilon": _use("clip_epsilon", "exploration_rate"),
        "c1 value_loss_coeff": _use("value_weight"),
        "c2 entropy_bonus entropy_coeff": _use("entropy_weight"),
        "advantage_normalization": _use("normalize_advantages"),
        "advantage_estimator": _use("lambda_", "n_step_return"),
        "td_lambda": _use("lambda_"),
        "temperature": _use("beta"),
        "w_max": _use("weight_clip"),
        "n_optimizer_steps train_steps_per_epoch": _use("n_passes", "n_actor_updates"),
        "policy_train_steps_per_epoch actor_optimization_steps": _use("n_passes", "n_actor_updates"),
        "value_train_steps_per_epoch critic_optimization_steps": _use(
            "n_passes", "n_critic_updates", "n_updates_per_round"
        ),
        "optimizer_batch_size policy_batch_size value_batch_size actor_batch_size critic_batch_size": _use(
            "batch_size", note="which counts steps"
        ),
        "n_trajectories_per_epoch num_samples_to_collect n_real_epochs": _use(
            "n_interactions_per_epoch", note="which counts steps"
        ),
        "replay_buffer_sample_size n_replay_epochs": _use(
            "replay_capacity", "AWR.replay_capacity", note="which counts steps"
        ),
        "max_slice_length": _use("n_step_return", "len_history_for_policy"),
        "double_dqn": _use("double"),
        "sync_freq": _use("target_sync_updates"),
        "smoothl1loss": _use("loss", note="'huber' or 'squared'"),
        "scale_value_targets": _drop("values are not scaled"),
        "policy_evals_per_epoch policy_eval_steps value_evals_per_epoch value_eval_steps": _drop(
            "losses are logged from training"
        ),
        "boundary done_frac_for_policy_save print_every_optimizer_steps trajectory_dump_min_count_per_shard": _drop(
            "rollouts have one shape, and a save can come at any epoch"
        ),
        # World models
        "max_range": _use("observation_range", "SerializedModel.observation_range"),
        "n_model_train_steps_per_epoch": _use("n_world_model_updates"),
        "model_train_batch_size": _use("world_model_batch_size"),
        "simulated_batch_size": _use("n_simulated_envs"),
        "policy_trainer_class init_policy_from_world_model initial_model initial_trajectory_dir": _drop(
            "SimPLe's policy is PPO's, and its model starts afresh"
        ),
    }
)

FLAGS = _by_name(
    {
        "--model": _use("--config=train.model=@MLP"),
        "--dataset --data_dir": _use("--config=train.inputs=@digits"),
        "--train_batch_size": _use("--config=PPO.n_envs=N"),
        "--eval_batch_size": _use("--config=PPO.n_eval_episodes=N"),
        "--parallelize_envs": _use("--config=PPO.n_workers=N"),
        "--trajectory_dump_dir": _use("--config=PPO.trajectory_dump_dir=DIR"),
        "--async_mode": _use("--config=PPO.async_mode=True"),
        "--envs_output_dir": _use("--config=PPO.env_kwargs=DICT"),
        "--gpu_cluster_chief_ip --gpu_cluster_port": _use("--coordinator_address"),
        "--gpu_cluster_n_hosts": _use("--n_hosts"),
        "--gpu_cluster_host_id": _use("--host_id"),
        "--disable_jit": _drop("set the variable JAX_DISABLE_JIT=1"),
        "--jax_debug_nans": _drop("set the variable JAX_DEBUG_NANS=1"),
        "--use_tpu": _drop("JAX takes a TPU where there is one"),
        "--log_level": _use("--debug"),
    }
)

TRAX_NAMES = frozenset([*CLASSES_AND_FUNCTIONS, *ARGUMENTS, *FLAGS])


def advice(replacement: Replacement | None, known: Collection[str] = (), owner: str = "") -> str:
    """Returns "use x" or "drop it: why". Given the `known` settings of an `owner`, it is "" if none applies."""
    if replacement is None:
        return ""
    names, note = replacement
    if not names:
        return f"drop it: {note}"
    if known:
        own = tuple(f"{owner}.{name}".removeprefix(".") for name in names if name in known)
        names = own[:1] or tuple(name for name in names if "." in name)
    elif any("." in name for name in names):
        names = tuple(name for name in names if "." in name)
    return f"use {' or '.join(names)}{note and ', '}{note}" if names else ""


def statement(name: str, advice: str) -> str:
    return f"{name} is Trax's; {advice}."


def is_statement(text: str) -> bool:
    return " is Trax's; " in text


def trax_hint(name: str, known: Collection[str] = ()) -> str:
    """Returns a sentence with a leading space, or "" if the argument or flag is not Trax's."""
    said = advice(FLAGS.get(name) or ARGUMENTS.get(name), known)
    return said and f" {statement(name, said)} See {PAGE}."
