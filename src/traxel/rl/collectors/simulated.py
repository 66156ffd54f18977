"""Collection inside a world model."""

from traxel.models.model import Tree
from traxel.models.world.world_model import WorldModel
from traxel.rl.collectors.collector import CollectionSettings, next_episode
from traxel.rl.collectors.compiled import CompiledCollector
from traxel.rl.envs.host.wrappers import Statistics
from traxel.rl.envs.jax.adapted import AdaptedEnv
from traxel.rl.envs.simulated import READING, SimulatedEnv, SimulationSettings, starting_among, variables_of
from traxel.rl.spaces import Space
from traxel.rl.types import Actor
from traxel.trainer.distributed.devices import Devices
from traxel.trainer.named_arrays import NamedArrays, leaves_by_name
from traxel.trainer.state import Learner


class SimulatedCollector(CompiledCollector):
    """The model's arrays and the first observations are arguments of its program. Whoever loads them saves them."""

    def __init__(
        self,
        model: WorldModel,
        shapes: Learner,
        simulation: SimulationSettings,
        observation_space: Space,
        actor: Actor,
        devices: Devices,
        shape: tuple[int, int],
        settings: CollectionSettings,
    ) -> None:
        self._model = model
        draw_start = starting_among(model, model.spaces.observation.blank(1))
        env = SimulatedEnv(model, variables_of(shapes), draw_start, simulation, observation_space=observation_space)
        super().__init__(AdaptedEnv(env, READING), actor, devices, shape, settings)

    def load(self, learned: Learner, first_observations: Tree) -> None:
        """It comes before `start` or `resume`."""
        attributes = {"variables": variables_of(learned), "draw_start": starting_among(self._model, first_observations)}
        self._loaded = self.devices.place(leaves_by_name(attributes))

    def start(self, seed: int, first_episode: int = 0, statistics: Statistics | None = None) -> None:
        self._start(seed, first_episode, self._loaded)

    def restart(self, seed: int, saved: NamedArrays, statistics: Statistics | None = None) -> None:
        self.start(seed, next_episode(saved))

    def state(self) -> Tree:
        return self.play._replace(faults=())
