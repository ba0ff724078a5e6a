"""The manual's examples run, and its reference names all that is public."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import typer

import tunequeue
from tunequeue.cli import app
from tunequeue.client.options import Options

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        f"docs/{name}.md"
        for name in (
            "start/first-study",
            "how-to/from-optuna",
            "what-travels",
            "strategies",
            "how-to/results",
            "how-to/going-on",
            "how-to/frameworks",
        )
    ],
)
def test_the_pages_examples_run(lab, page):
    lab.write("tune.py", "\n".join(blocks(page, "python")))
    lab.start([sys.executable, "tune.py"]).succeeds()
    for command in (line for block in blocks(page, "sh") for line in block.splitlines()):
        if command.startswith("tunequeue"):
            assert lab.cli(*shlex.split(command)[1:], local=True)


@pytest.mark.slow
def test_the_one_line_examples_run(lab):
    lab.worker(gpus=lab.gpus(4))
    lines = [line for page in ("resources", "gangs") for line in blocks(f"docs/how-to/{page}.md", "python")]
    (diff,) = blocks("README.md", "diff")
    lines = [*(line[1:] for line in diff.splitlines() if line[0] != "-"), *lines]
    source = re.sub(r"n_trials=\d+", "n_trials=1", "\n".join(lines))
    lab.script(f"objective = lambda trial: len(tunequeue.current().gpus)\n{source}").succeeds()
    (study,) = lab.cli_json("studies")
    assert (study["finished"], study["best_value"]) == (3, 1)


@pytest.mark.slow
def test_the_demo_prunes_and_passes_97_percent(lab):
    lab.start([sys.executable, ROOT / "examples" / "digits.py"]).succeeds(200)
    trials = lab.cli_json("trials", "digits", local=True)
    assert len(trials) == 30
    assert {trial["state"] for trial in trials} == {"COMPLETE", "PRUNED"}
    assert max(trial["values"][0] for trial in trials if trial["state"] == "COMPLETE") > 0.97


def test_the_reference_names_every_function_option_command_and_flag():
    commands = typer.main.get_command(app).commands
    flags = {param.opts[0] for command in commands.values() for param in command.params if not param.hidden}
    names = {*tunequeue.__all__, *Options.__annotations__, *commands, *(flag for flag in flags if flag[0] == "-")}
    reference = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    assert {name for name in names - {"__version__"} if not re.search(rf"`{name}\b", reference)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, _, anchor in (store.partition("#") for store in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in [title.lower().replace(" ", "-") for title in re.findall("#+ (.*)", target.read_text())]
