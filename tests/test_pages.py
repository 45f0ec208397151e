"""The report and the tree viewer, in a real browser without a network."""

import csv
import json

import pytest
from commands import program
from playwright.sync_api import sync_playwright
from tiny import QUESTIONS

from branchwise import InputError, Problem, Solver
from branchwise.files import write_jsonl
from branchwise.pipeline import layout
from branchwise.pipeline.editing import change_params
from branchwise.pipeline.workspace import init
from branchwise.reports import tables
from branchwise.reports.charts import Point, frontier
from branchwise.reports.runs import save_run
from branchwise.reports.viewer import write_viewer
from branchwise.solver.resuming import solve_resumably

NASTY = "=1+1 </script><script>window.hacked=1</script><img src=x onerror='window.hacked=1'>"


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    page, faults = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    yield lambda path: page.goto(path.as_uri()) and page
    assert not faults and page.evaluate("window.hacked") is None


def test_the_report_shows_runs_and_keeps_text_as_text(models, visit, cli, tmp_path):
    init(tmp_path, "smoke")
    change_params(tmp_path, {"rounds": {}, "baselines": {}})
    problems = [Problem(NASTY, "77", "a"), *(Problem(q, "1", q) for q in QUESTIONS[:7])]
    for name in ("greedy", "beam"):
        solver = Solver(*models(), method=name, max_tokens=24, step_tokens=6)
        journals = {
            seed: solve_resumably(solver.variant(seed), problems, tmp_path / f"{name}{seed}", name)
            for seed in (0, 1)
        }
        about = {"method": name, "split": "test", "seeds": [0, 1], "settings": {}}
        save_run(layout.RUNS / name, about, journals, str.__eq__, False)
    assert "vs greedy" in cli("report").out

    page = visit(tmp_path / layout.PAGE)
    titles = page.locator("h2").all_text_contents()
    assert {"Results", "Seeds", "Failures", "By difficulty", "Wrong answers"} <= {*titles}
    assert page.locator("#results svg").count() == 2
    assert sorted(page.locator("#results svg .label").all_text_contents()) == 2 * ["beam"] + 2 * [
        "greedy"
    ]
    assert NASTY in page.locator("#wrong td").all_text_contents()
    with (layout.TABLES / "wrong.csv").open(newline="") as file:
        assert [*csv.reader(file)][1][1] == f"'{NASTY}"
    assert "\\<script>" in (layout.TABLES / "wrong.md").read_text()


def test_a_csv_keeps_numbers_and_disarms_formulas():
    cells = ["-1.5", "+2", "=A1", " @x", "-2+3", "a=b"]
    assert tables.as_csv([cells]) == "-1.5,+2,'=A1,' @x,'-2+3,a=b\r\n"


def test_the_frontier_has_the_runs_that_nothing_cheaper_beats():
    points = [Point(*xy) for xy in [(3, 5), (1, 2), (2, 1), (3, 6), (9, 6)]]
    assert frontier(points) == [Point(1, 2), Point(3, 6)]


def node(parent, text, value=0.5, **more):
    facts = {"deviation": 0.125, "prior": 1, "visits": 3, "q": None, "merged_into": None}
    flags = dict.fromkeys(["finished", "pruned", "rollout"], False)
    return {"parent": parent, "text": text, "value": value} | facts | flags | more


def tree(name, correct, nodes, chosen):
    about = {"format_version": 1, "id": name, "method": "beam", "correct": correct}
    return about | {"nodes": nodes, "chosen": chosen, "solutions": [chosen]}


def test_the_viewer_shows_replays_and_filters_from_the_keyboard(visit, cli, tmp_path):
    small = [node(None, "q"), node(0, "weak", 0.1, pruned=True), node(0, NASTY, 0.9)]
    small += [node(0, "twin", 0.8, merged_into=2), node(2, "done", finished=True)]
    large = [node(None, "big"), *(node((n - 1) // 4, f"step {n}") for n in range(1, 5000))]
    write_jsonl(tmp_path / "t.jsonl", [tree("a", True, small, 4), tree("b", False, large, 4999)])
    assert "shows 2 trees" in cli("view", "t.jsonl").out
    page = visit(tmp_path / "trees.html")

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return [text[2:] for text in page.locator("#rows .step").all_text_contents()]

    assert after() == ["q", NASTY, "done", "twin", "weak"]
    assert page.locator("#rows .fate").all_text_contents() == ["", "", "chosen", "merged", "pruned"]
    assert page.locator("#node-2 .figure").all_text_contents() == ["0.900", "0.125", "3"]
    assert page.locator("#rows .chosen").count() == 3
    assert after("ArrowDown", "ArrowLeft", "m") == ["q", NASTY, "weak"]
    assert after("c", "[") == ["q", NASTY, "weak"] and after("[") == ["q"]
    after(" ")
    page.wait_for_selector("#node-4")

    assert after("w")[0] == "big" and page.locator("option").count() == 1
    assert "5000 of 5000 nodes" in page.text_content("#status")
    assert len(after("End")) < 60  # only the rows in view are drawn
    assert "step 4999" in after("c") and page.text_content("#path").endswith("step 4999")


def test_real_trees_open_and_other_files_are_refused_by_line(models, visit, tmp_path):
    solver = Solver(*models(), method="mcts-simulate", rounds=6, max_tokens=24, step_tokens=6)
    saved = solver.solve("q", keep_tree=True).tree
    write_jsonl(path := tmp_path / "t.jsonl", [saved])
    write_viewer(path, tmp_path / "t.html", 1, False)
    assert f"of {len(saved['nodes'])} nodes" in visit(tmp_path / "t.html").text_content("#status")
    for line in ("{}", json.dumps(tree("a", True, [node(0, "its own parent")], 0))):
        path.write_text(f"\n{line}")
        with pytest.raises(InputError, match="line 2: not a saved tree"):
            write_viewer(path, tmp_path / "t.html", 1, False)
