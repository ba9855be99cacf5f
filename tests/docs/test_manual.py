"""The README and the manual say only what works. Pages about one launcher are tested beside it."""

import ast
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere_and_every_page_is_listed(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_loops_that_are_shown_are_those_of_the_examples():
    ddp, elastic, _ = samples("docs/own-loop.md", "python")
    for sample, example in [(ddp, "own_model_ddp.py"), (elastic, "own_model.py")]:
        lines = iter((ROOT / "examples" / example).read_text().splitlines())
        assert all(line in lines for line in sample.splitlines()), f"{example} has these lines, in order"
    assert samples("README.md", "python") == [elastic]


def test_packages_import_one_way():
    table = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/contributing.md").read_text(), re.MULTILINE)
    assert sorted(table) == sorted(p.parent.name for p in (ROOT / "elastic_opd").glob("*/__init__.py"))
    for level, package in enumerate(table):
        for file in (ROOT / "elastic_opd" / package).rglob("*.py"):
            imports = (
                n.module or "" for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.ImportFrom)
            )
            for module in imports:
                assert not any(module.startswith(f"elastic_opd.{later}") for later in table[level + 1 :]), (
                    file
                )
                assert package == "train" or not module.startswith("transformers"), file


@pytest.mark.slow
def test_the_commands_and_the_agent_of_the_own_loop_page_give_one_set_of_weights(cluster):
    (cluster.folder / "examples").symlink_to(ROOT / "examples")
    [commands] = samples("docs/own-loop.md", "sh")
    programs = [shlex.split(line) for line in commands.splitlines()]
    programs.append(["python", "-c", samples("docs/own-loop.md", "python")[-1]])
    tools = Path(sys.executable).parent
    started = [cluster.start(tools / program, *args, cwd=cluster.folder) for program, *args in programs]
    assert [process.wait() for process in started] == [0, 0, 0]
    weights = [file.read_bytes() for file in cluster.folder.glob("runs/*/model.pt")]
    assert len(weights) == 3 and len(set(weights)) == 1
