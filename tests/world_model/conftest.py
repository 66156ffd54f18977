import pytest

from tests.support.worlds import Corridor, tiny_world_model
from traxel import supervised, world_model


@pytest.fixture(scope="session")
def corridor_run(tmp_path_factory):
    """A serialized model that has learned the corridor exactly."""
    folder = tmp_path_factory.mktemp("corridor")
    inputs = world_model.episode_inputs(env_name=Corridor, n_steps=1000, window=4, batch_size=32)
    callback = world_model.SerializedModelEvaluation(context_lengths=(0, 2), horizon_lengths=(1, 3), temperature=0)
    options = {"loss_fn": world_model.world_model_loss, "lr_schedule_fn": 0.01, "eval_frequency": 400, "random_seed": 0}
    supervised.train(folder, tiny_world_model(), inputs, steps=400, callbacks=callback, **options)
    return folder
