"""The manual stays true: its code runs, its links lead somewhere, and it names every tag."""

import re
import shlex

import pytest
from PIL import Image

from tests.support import glossary, tutorials
from tests.support.runs import REPOSITORY, run_python, small_awr, small_dqn, small_loop, small_ppo
from traxel.cli.flags import make_parser

PATHS = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
PAGES = {str(path.relative_to(REPOSITORY)): path.read_text() for path in PATHS}
SNIPPETS = {name: "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)) for name, text in PAGES.items()}


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, code in SNIPPETS.items() if code])
def test_the_python_of_each_page_runs(page, tmp_path):
    assert run_python(SNIPPETS[page] + "\nprint('the end')", cwd=tmp_path).endswith("the end")


# A pattern in the page with this run's output, and what the text around it says of that number.
CLAIMS = {
    "first-run": [(r"stayed up for (\d+)", lambda steps: steps > 450)],
    "own-environment": [(r"reached (\d+) of", lambda n: n > 85), (r"Success rate: (\d+)", lambda plain: plain < 80)],
    "world-model": [(r"mean return +(\S+)", lambda mean: mean > -200)],
    "own-data": [(r"best: step (\d+)", lambda step: step < 500), (r"accuracy (\d+)", lambda percent: percent > 92)],
    "translation": [(r"\n  bleu +(\S+)", lambda bleu: bleu > 90)],
    "fine-tuning": [(r"down by (\d\.\d+)", lambda fall: fall > 0.1)],
    "own-algorithm": [(r"True +eval return +5 +(\S+)", lambda mean: mean > 200)],
}


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize("name", CLAIMS)
def test_each_tutorial_works_as_written(name, tmp_path):
    page = tutorials.follow(name, tmp_path)
    for pattern, holds in CLAIMS[name]:
        assert holds(float(re.search(pattern, page)[1])), page
    assert {Image.open(tmp_path / picture).width > 400 for picture in tutorials.pictures_of(page)} == {True}


def test_no_tutorial_is_left_out():
    assert {path.stem for path in REPOSITORY.glob("docs/tutorials/*.md")} == set(CLAIMS)


def test_a_tutorial_may_show_other_numbers_but_no_other_words():
    printed = "start\nstep 5  loss 1e-05\nend\n"
    assert tutorials.as_printed("...\nstep 10  loss 0.2\n", printed) == "...\nstep 5  loss 1e-05\n"
    for shown in ("step 5  error 1e-05\n", "end\nstart\n"):
        with pytest.raises(AssertionError, match="The tutorial shows"):
            tutorials.as_printed(shown, printed)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "command"), [("sb3", "train-rl"), ("trax", "train")])
def test_the_config_for_those_from_another_library_trains(page, command, tmp_path):
    (config,) = re.findall(r'```ini title=".*?"\n(.*?)```', PAGES[f"docs/how-to/{page}.md"], re.DOTALL)
    (tmp_path / "mine.gin").write_text(config)
    flags = ["--config_file=mine.gin", "--output_dir=run", f"--config={command.replace('-', '_')}.steps=256"]
    code = "import sys; from traxel.cli.main import main; sys.exit(main(sys.argv[1:]))"
    assert "Finished at step 256" in run_python(code, command, *flags, cwd=tmp_path)


def test_every_command_parses():
    blocks = [block for text in PAGES.values() for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)]
    lines = [line for block in blocks for line in block.replace("\\\n", "").splitlines() if line.startswith("traxel ")]
    assert len(lines) > 30
    for line in lines:
        make_parser().parse_args(shlex.split(line, comments=True)[1:])


def test_the_glossary_is_what_the_declarations_say():
    assert glossary.PAGE.read_text() == glossary.page(), "Run `python -m tests.support.glossary`."


def test_every_tag_is_declared_and_in_the_glossary(tmp_path):
    with small_loop(tmp_path / "a") as loop, small_ppo("CartPole-v1", tmp_path / "b", n_eval_episodes=1) as ppo:
        loop.run(5)
        ppo.run(160)
    with small_dqn(output_dir=tmp_path / "c") as dqn, small_awr(output_dir=tmp_path / "d") as awr:
        dqn.run(32)
        awr.run(16)
    for each in (loop, ppo, dqn, awr):
        glossary.assert_all_declared(each)


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "td3", "iql", "awr", "cloning", "simple", "mbpo"])
def test_the_algorithms_pages_share_a_template(name):
    headings = ["Example", "When to use it", "How it works", "What to tune", "Configs and results"]
    assert re.findall("^## (.*)", PAGES[f"docs/explanations/{name}.md"], re.MULTILINE) == headings


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere_in_a_clone(page):
    """The anchors of Python names exist only on the site, whose build checks them."""
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w.-]*)\)", PAGES[page]):
        target = (REPOSITORY / page).parent / file if file else REPOSITORY / page
        assert target.exists()
        if anchor and not anchor.startswith("traxel."):
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
