"""The names that Trax has and Traxel lacks, so that an error can point to what replaces them."""

from collections.abc import Callable
from typing import Any

_CLASSES_AND_FUNCTIONS = """
    A2C A2CJoint AWRJoint Adafactor Adam Agent AtariCnn AtariCnnBody AwrTrainer BaseTrainer CategoryAccuracy
    CategoryCrossEntropy CrossEntropyLoss EvalAdjustingSchedule ExpertIteration GRULM L2Loss LoopAWR Momentum
    MultifactorSchedule PPOJoint PolicyAndValue PolicyGradient PolicySchedule PureMLP Quality RLTask RMSProp RawPolicy
    Relu SGD SamplingAWR Value WeightedCategoryAccuracy WeightedCategoryCrossEntropy batch_fn batcher constant
    Reformer ReformerLM Resnet50 Transformer TransformerEncoder
    data_streams load_trainer_state named_stream BoxSpaceSerializer SerializedSequenceSimulatedEnvProblem
"""
_ARGUMENTS = """
    adasum additional_eval_streams boundary checkpoint_high_metric checkpoint_low_metric controller custom_train_fn
    done_frac_for_policy_save double_dqn entropy_bonus entropy_coeff epsilon eval_model eval_steps flatten light_rl
    light_rl_trainer loss_chunk_size loss_layer loss_name lr_schedule metric_names mode n_evals n_optimizer_steps
    n_replay_epochs n_steps_per_checkpoint n_steps_per_permanent_checkpoint n_weights_shards nontrainable_param_map
    num_actions num_samples_to_collect only_eval optimizer_batch_size permanent_checkpoint_at
    permanent_checkpoint_frequency permanent_checkpoints_at policy_and_value_model policy_and_value_optimizer
    policy_and_value_two_towers policy_and_value_vocab_size print_every_optimizer_steps rendered_env
    replay_buffer_sample_size resize resize_dims sample_batch save_graphs separate_eval smoothl1loss sync_freq
    td_lambda timestep_to_np trajectory_dump_min_count_per_shard use_loop use_memory_efficient_trainer w_max
    init_policy_from_world_model initial_model initial_trajectory_dir max_range n_model_train_steps_per_epoch
    n_real_epochs policy_trainer_class simulated_batch_size
"""
_METHODS = "load_checkpoint model_weights new_rng run_evals save_checkpoint save_state train_step training_loop"
_FLAGS = """
    --data_dir --dataset --disable_jit --envs_output_dir --eval_batch_size --jax_debug_nans --log_level --model
    --parallelize_envs --train_batch_size --trajectory_dump_dir --use_tpu --async_mode
    --gpu_cluster_chief_ip --gpu_cluster_host_id --gpu_cluster_n_hosts --gpu_cluster_port
"""

TRAX_NAMES = frozenset(f"{_CLASSES_AND_FUNCTIONS} {_ARGUMENTS} {_METHODS} {_FLAGS}".split())


def trax_hint(name: str) -> str:
    """Returns a sentence with a leading space, or "" if the name is not Trax's."""
    parts = str(name).split(".")
    if parts[0] == "trax" or parts[-1] in TRAX_NAMES:
        return f" {name} is Trax's: docs/trax.md says what replaces it."
    return ""


def missing_names(module: str) -> Callable[[str], Any]:
    """Returns a module-level `__getattr__` that only words the error."""

    def refuse(name: str) -> Any:
        if name in _CLASSES_AND_FUNCTIONS.split():
            # `from module import name` would swallow the message of an AttributeError.
            raise ImportError(f"{module} has no {name}.{trax_hint(name)}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse
