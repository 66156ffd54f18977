"""The manual stays true: its Python runs, and it names every setting and tag."""

import inspect
import re

import pytest

from tests.support import glossary
from tests.support.runs import REPOSITORY, run_python, small_awr, small_dqn, small_loop, small_ppo
from traxel import rl, supervised, trainer, world_model

PAGES = {path.name: path.read_text() for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]}
SNIPPETS = {name: "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)) for name, text in PAGES.items()}


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, code in SNIPPETS.items() if code])
def test_the_python_of_each_page_runs(page, tmp_path):
    assert run_python(SNIPPETS[page] + "\nprint('the end')", cwd=tmp_path).endswith("the end")


@pytest.mark.parametrize(
    "function",
    [
        rl.PPO,
        rl.DQN,
        rl.SAC,
        rl.TD3,
        rl.IQL,
        rl.AWR,
        rl.BehaviorCloning,
        rl.train_rl,
        supervised.train,
        supervised.Loop,
        supervised.Pipeline,
        supervised.text_files,
        trainer.reduce_on_plateau,
        world_model.SimPLe,
        world_model.MBPO,
        world_model.episode_inputs,
    ],
)
def test_every_setting_is_documented(function):
    manual = "".join(text for name, text in PAGES.items() if name != "reference.md")
    assert [name for name in inspect.signature(function).parameters if f"`{name}`" not in manual] == []


def test_the_glossary_is_what_the_declarations_say():
    assert PAGES["tensorboard.md"] == glossary.page(), "Run `python -m tests.support.glossary`."


def test_every_tag_is_declared_and_in_the_glossary(tmp_path):
    with small_loop(tmp_path / "a") as loop, small_ppo("CartPole-v1", tmp_path / "b", n_eval_episodes=1) as ppo:
        loop.run(5)
        ppo.run(160)
    with small_dqn(output_dir=tmp_path / "c") as dqn, small_awr(output_dir=tmp_path / "d") as awr:
        dqn.run(32)
        awr.run(16)
    for each in (loop, ppo, dqn, awr):
        glossary.assert_all_declared(each)


@pytest.mark.parametrize(
    "page", ["ppo.md", "dqn.md", "sac.md", "td3.md", "iql.md", "awr.md", "cloning.md", "simple.md", "mbpo.md"]
)
def test_the_algorithms_pages_share_a_template(page):
    headings = ["Example", "What it suits", "Settings", "Details", "What to watch", "Configs and results"]
    assert re.findall("^## (.*)", PAGES[page], re.MULTILINE) == headings


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = REPOSITORY if page == "README.md" else REPOSITORY / "docs"
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", PAGES[page]):
        assert (folder / (file or page)).exists()
        if anchor:
            headings = re.findall("^#+ (.*)", (folder / (file or page)).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
