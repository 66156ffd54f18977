"""Times Rejax, compiled beforehand and with evaluation off. Runs in the peers' environment."""

import sys

import jax
import rejax
import workloads


def ppo(**shared):
    return rejax.PPO.create(
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
        num_envs=workloads.N_ENVS,
        num_steps=workloads.N_STEPS,
        num_epochs=workloads.N_PASSES,
        num_minibatches=workloads.N_MINIBATCHES,
        max_grad_norm=0.5,
        ent_coef=0.0,
        **shared,
    )


def dqn(**shared):
    work = workloads.DQN["dqn-compiled"]
    return rejax.DQN.create(
        agent="QNetwork",
        agent_kwargs={"activation": "relu"},  # Its layers are always 64x64.
        num_envs=work["n_envs"],
        num_epochs=work["n_envs"] // work["steps_per_update"],
        batch_size=work["batch_size"],
        buffer_size=work["capacity"],
        fill_buffer=workloads.WARM_UP_STEPS,
        target_update_freq=workloads.TARGET_SYNC_STEPS,
        eps_start=workloads.EXPLORATION_RATE,
        eps_end=workloads.EXPLORATION_RATE,
        max_grad_norm=10.0,
        ddqn=False,
        **shared,
    )


def measure(workload):
    n_steps = workloads.PPO_STEPS.get(workload) or workloads.DQN[workload]["n_steps"]
    algorithm = (dqn if workload in workloads.DQN else ppo)(
        env="CartPole-v1",
        learning_rate=workloads.LEARNING_RATE,
        total_timesteps=n_steps,
        eval_freq=n_steps,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda algorithm, state, key: ())
    key = jax.random.PRNGKey(0)
    train = jax.jit(algorithm.train).lower(key).compile()
    return workloads.rate_of(lambda n: jax.block_until_ready(train(key)), n_steps)


if __name__ == "__main__":
    print(*measure(sys.argv[1]))
