"""Trains shipped configs, and takes the manual's pictures of TensorBoard: `python -m tests.support.screenshots`."""

import contextlib
import io
import subprocess
import sys
import tempfile

from PIL import Image

from tests.support import browser
from tests.support.runs import REPOSITORY

RUNS = {
    "runs/ppo": ["train-rl", "--config_file=ppo_cartpole"],
    "runs/digits": ["train", "--config_file=mlp_digits"],
    "sweep": ["train-rl", "--config_file=ppo_pendulum", "--n_seeds=4", "--sweep=PPO.learning_rate=[1e-4, 1e-3]"],
}
# The folder and the tab of each, the size of the part that is kept, and a pattern of the runs to tick.
PICTURES = {
    "tensorboard.png": ("runs", "timeseries", 1440, 850, None),
    "custom_scalars.png": ("runs", "custom_scalars", 1500, 810, None),
    "group.png": ("sweep", "custom_scalars", 1500, 440, "^[^/]*$"),
    "hparams.png": ("sweep", "hparams", 1900, 480, None),
}
MILLISECONDS_TO_DRAW = 8000


def main():
    # TensorBoard shows its folder's path as it was given.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, (command, *flags) in RUNS.items():
            seed = f"--config={command.replace('-', '_')}.random_seed=0"
            subprocess.run([sys.executable, "-m", "traxel", command, *flags, seed, f"--output_dir={name}"], check=True)
        for file, (folder, tab, width, height, runs) in PICTURES.items():
            with browser.tabs_of(folder) as open_tab:
                page = open_tab(tab, width)
                if runs:
                    page.locator("tf-runs-selector input").first.fill(runs)
                page.wait_for_timeout(MILLISECONDS_TO_DRAW)
                png = page.screenshot(clip={"x": 0, "y": 0, "width": width, "height": height})
            Image.open(io.BytesIO(png)).convert("RGB").quantize().save(REPOSITORY / "docs/images" / file, optimize=True)


if __name__ == "__main__":
    main()
