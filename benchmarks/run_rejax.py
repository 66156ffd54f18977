"""Times Rejax's PPO, compiled beforehand and with evaluation off. Runs in the peers' environment."""

import json
import time

import jax
import rejax
import workloads


def main():
    algorithm = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
        num_envs=workloads.N_ENVS,
        num_steps=workloads.N_STEPS,
        num_epochs=workloads.N_PASSES,
        num_minibatches=workloads.N_MINIBATCHES,
        learning_rate=workloads.LEARNING_RATE,
        max_grad_norm=0.5,
        ent_coef=0.0,
        total_timesteps=workloads.COMPILED_STEPS,
        eval_freq=workloads.COMPILED_STEPS,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda algorithm, state, key: ())
    key = jax.random.PRNGKey(0)
    train = jax.jit(algorithm.train).lower(key).compile()
    start = time.perf_counter()
    jax.block_until_ready(train(key))
    print(json.dumps({"steps_per_second": workloads.COMPILED_STEPS / (time.perf_counter() - start)}))


if __name__ == "__main__":
    main()
