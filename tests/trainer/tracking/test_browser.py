"""What a user sees: a real TensorBoard, on real runs, in a real browser."""

import pytest

from tests.support import browser
from tests.support.runs import small_awr, small_loop, small_ppo

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not browser.CHROMIUM, reason="chromium is not on the path")]


def is_on_screen(locator):
    locator.wait_for()
    box = locator.bounding_box()
    return 0 <= box["y"] <= browser.SCREEN["height"] - box["height"]


def test_the_return_is_on_the_first_screen_and_every_tab_draws(tmp_path):
    evaluating = {"n_eval_episodes": 3, "eval_every_n": 5, "eval_temperatures": (1.0,), "eval_video_steps": 2}
    with small_ppo("CartPole-v1", tmp_path / "ppo", **evaluating) as ppo, small_loop(tmp_path / "loop") as loop:
        ppo.run(160)
        loop.run(10)
        _, score = ppo.history.latest("eval", "eval/raw_reward_mean/temperature_1.0")
    with small_awr(output_dir=tmp_path / "awr") as awr:  # Its tags begin with "actor".
        awr.run(160)

    with browser.tabs_of(tmp_path) as open_tab:
        card = open_tab().locator("scalar-card-component", has_text="Overview/episode_return/eval")
        assert is_on_screen(card.locator("line-chart"))
        card.get_by_text("ppo", exact=True).wait_for()

        page = open_tab("custom_scalars")
        returns = page.locator("tf-custom-scalar-margin-chart-card", has_text="episode return")
        returns.locator(".area-plot path.area[d*='L']").first.wait_for(state="attached")
        returns.get_by_text("Matches (2)").wait_for()  # Training and evaluation.
        losses = page.locator("tf-custom-scalar-multi-line-chart-card", has_text="loss")
        losses.get_by_text("Matches (2)").wait_for()
        assert not page.get_by_text("Missing Tags").first.is_visible()

        image = open_tab("images").locator("tf-image-loader img").first
        image.wait_for()
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") == 600

        page = open_tab("text")
        page.get_by_text("torso/dense_0/kernel").first.wait_for()
        page.get_by_text("n_interactions_per_epoch").first.wait_for()

        table = open_tab("hparams").locator("tf-hparams-table-view")
        table.get_by_text("ppo", exact=True).wait_for()
        table.get_by_text("Overview/episode_return/eval").wait_for()
        table.get_by_text(f"{score:#.5g}", exact=True).wait_for()
