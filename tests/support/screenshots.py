"""Trains shipped configs, and takes the manual's pictures of TensorBoard: `python -m tests.support.screenshots`."""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.support import browser
from tests.support.runs import REPOSITORY

RUNS = {
    "runs/ppo": ["train-rl", "--config_file=ppo_cartpole"],
    "runs/digits": ["train", "--config_file=mlp_digits"],
    "sweep": ["train-rl", "--config_file=ppo_pendulum", "--n_seeds=4", "--sweep=PPO.learning_rate=[1e-4, 1e-3]"],
}
# The folder and the tab of each, and the part of the screen that is kept: not the foot, which has the path.
PICTURES = {
    "tensorboard.png": ("runs", "timeseries", (1440, 850)),
    "custom_scalars.png": ("runs", "custom_scalars", (1440, 850)),
    "group.png": ("sweep", "custom_scalars", (1440, 500)),
    "hparams.png": ("sweep", "hparams", (1900, 480)),
}
MILLISECONDS_TO_DRAW = 8000


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name, (command, *flags) in RUNS.items():
            seed = f"--config={command.replace('-', '_')}.random_seed=0"
            traxel = [sys.executable, "-m", "traxel", command, *flags, seed, f"--output_dir={name}"]
            subprocess.run(traxel, cwd=scratch, check=True)
        for file, (folder, tab, (width, height)) in PICTURES.items():
            with browser.tabs_of(Path(scratch, folder)) as open_tab:
                page = open_tab(tab, width)
                page.wait_for_timeout(MILLISECONDS_TO_DRAW)
                png = page.screenshot(clip={"x": 0, "y": 0, "width": width, "height": height})
            Image.open(io.BytesIO(png)).convert("RGB").quantize().save(REPOSITORY / "docs" / file, optimize=True)


if __name__ == "__main__":
    main()
