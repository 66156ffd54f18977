"""Trains several runs side by side, in one vmapped program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from traxel.errors import RunError
from traxel.models.contract import Tree
from traxel.rl.policy_based_trainer import PolicyBasedTrainer
from traxel.trainer.devices import small_network_options
from traxel.trainer.driving import drive
from traxel.trainer.settings import Budget
from traxel.trainer.stretch import Stretch
from traxel.trainer.trainer import Trainer


def can_share_a_program(trainer: Trainer) -> bool:
    """A controlled setting's factor has a key of its own in each run."""
    if not isinstance(trainer, PolicyBasedTrainer) or trainer.n_devices > 1:
        return False
    call = trainer.next_fused_call()
    return call is not None and not call.arguments[-1].factors


def differ_only_in(trainers: Sequence[Trainer], swept: Sequence[str]) -> bool:
    """One setting may decide the default of another."""
    rest = [{name: x for name, x in each.settings.items() if name not in (*swept, "random_seed")} for each in trainers]
    return all(settings == rest[0] for settings in rest)


def train_in_lockstep(
    trainers: Sequence[PolicyBasedTrainer],
    swept: Sequence[str],
    budget: Budget,
    give_up: Callable[[Trainer, RunError], None],
) -> None:
    """Takes trainers that were built alike, but for their seeds and the `swept` ones among their sweepable settings.

    Each has a lane of the program for good. One that waits, has ended or has failed leaves its lane to a copy of
    another's, so the program and its rounding stay the same whatever happens to the others.
    """
    first = trainers[0].next_fused_call(swept)
    assert first is not None

    def epoch_of_every_run(lanes: list[tuple[Any, ...]]) -> list[Tree]:
        results = jax.vmap(first.epoch.function)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *lanes))
        return [jax.tree.map(lambda leaf, lane=lane: leaf[lane], results) for lane in range(len(lanes))]

    program = first.epoch.collector.devices.jit(epoch_of_every_run, compiler_options=small_network_options())

    def take_epochs(moving: list[Stretch]) -> None:
        is_moving = [any(stretch.trainer is trainer for stretch in moving) for trainer in trainers]
        calls = [
            trainer.next_fused_call(swept) if moves else None
            for trainer, moves in zip(trainers, is_moving, strict=True)
        ]
        stand_in = next(filter(None, calls))
        for call, result in zip(calls, program([(call or stand_in).arguments for call in calls]), strict=True):
            if call:
                call.epoch.result = result

    drive(
        [Stretch(trainer, budget, ends_run=True) for trainer in trainers],
        take_epochs,
        lambda stretch, error: give_up(stretch.trainer, error),
    )
