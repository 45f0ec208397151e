"""The report and the tree viewer, in a real browser without a network."""

import csv
import itertools
import json
import re

import pytest
from commands import program
from made_up import PROBLEMS, SEARCHES, perfect, store, store_pool, workspace
from playwright.sync_api import expect, sync_playwright
from tiny import QUESTIONS

from branchwise import InputError, Problem, Solver
from branchwise.files import read_jsonl, write_jsonl
from branchwise.reports import tables
from branchwise.reports.diagnostics import DIFFICULTIES
from branchwise.reports.runs import save_run
from branchwise.reports.viewer import write_viewer
from branchwise.solver.resuming import solve_resumably
from branchwise.workspace import layout
from branchwise.workspace.create import init
from branchwise.workspace.editing import change_params

FITS = "one => one.scrollWidth <= one.clientWidth"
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
    assert {"Conclusions", "Seeds", "Failures", "By difficulty", "Wrong answers"} <= {*titles}
    assert page.locator("#results svg").count() == 2
    labels = page.locator("#results svg text").all_text_contents()
    assert labels.count("beam") == labels.count("greedy") == 2
    assert NASTY in page.locator("#wrong td").all_text_contents()
    with (layout.TABLES / "wrong.csv").open(newline="") as file:
        assert [*csv.reader(file)][1][1] == f"'{NASTY}"
    assert "\\<script>" in (layout.TABLES / "wrong.md").read_text()
    page.locator("#wrong a").first.click()
    assert NASTY in page.text_content("#node-0")


def test_a_csv_keeps_numbers_and_disarms_formulas():
    cells = ["-1.5", "+2", "=A1", " @x", "-2+3", "a=b"]
    assert tables.as_csv([cells]) == "-1.5,+2,'=A1,' @x,'-2+3,a=b\r\n"


@pytest.fixture
def made_up(tmp_path, cli):
    crowd = {f"rival-{n}": {"method": "greedy"} for n in range(8)}  # all on one dot
    params = workspace(tmp_path, searches=SEARCHES | crowd)
    store_pool(tmp_path, params, lambda number: number % 3 / 5, perfect)
    for name in crowd:
        store(tmp_path, params, name, [[("1" if n % 2 else "2", None)] for n in range(PROBLEMS)])
    assert cli("report").out.count("What limits 'weighted' now") == 1
    return tmp_path / layout.PAGE


def test_the_report_leads_with_conclusions_and_can_be_read_at_800_pixels(made_up, visit):
    page = visit(made_up)
    assert page.locator("h2").all_text_contents()[:2] == ["Conclusions", "Accuracy against cost"]
    assert "120 test problems" in page.text_content("main > p")
    explained = {term[:-1] for term in page.locator(".terms b").all_text_contents()}
    plain = {"run", "split", "id", "question", "answer given", "search", "verifier"}
    plain |= {level + unit for level in DIFFICULTIES for unit in (" %", ", tokens")}
    assert {*page.locator("th").all_text_contents()} - plain <= explained

    page.set_viewport_size({"width": 800, "height": 900})
    assert page.evaluate(f"[...document.querySelectorAll('html, .scroll')].every({FITS})")
    labels = page.locator("#results svg").first.locator("text", has_text="rival-").all()
    boxes = sorted((label.bounding_box() for label in labels), key=lambda box: box["y"])
    assert len(boxes) == 8 and min(box["height"] for box in boxes) >= 11
    assert all(a["y"] + a["height"] <= b["y"] for a, b in itertools.pairwise(boxes))

    light = labels[0].evaluate("label => getComputedStyle(label).fill")
    page.emulate_media(color_scheme="dark")
    assert labels[0].evaluate("label => getComputedStyle(label).fill") != light


def test_wrong_answers_are_counted_and_lead_to_their_trees(made_up, visit):
    page = visit(made_up)
    wrong = sum(not row["correct"] for row in read_jsonl(layout.RUNS / "weighted/results.jsonl"))
    assert f"got {wrong} wrong. These are the first 50." in page.text_content("#wrong p")
    assert page.locator("#wrong tbody tr").count() == 50
    question = page.locator("#wrong tbody tr").nth(7).locator("td").nth(1).text_content()
    page.locator("#wrong a").nth(7).click()
    page.wait_for_selector("#node-0")
    assert page.locator("#rows .step").all_text_contents()[:2] == [f"▾ {question}", "▾ First."]
    assert page.locator("#node-1 .figure").first.text_content() == "×5"
    page.keyboard.press("ArrowDown")
    shown = page.inner_text("main") + page.inner_text("aside")
    assert not re.search("rollout|prior|not scored|expansion", shown)
    page.click("text=Report")
    assert page.url.endswith("report.html#wrong")


def node(parent, text, value=0.5, **more):
    facts = {"deviation": 0.125, "prior": 1, "visits": 3, "q": None, "merged_into": None}
    flags = dict.fromkeys(["finished", "pruned", "rollout"], False)
    return {"parent": parent, "text": text, "value": value} | facts | flags | more


def tree(name, correct, nodes, chosen):
    about = {"format_version": 1, "id": name, "method": "beam", "correct": correct}
    return about | {"nodes": nodes, "chosen": chosen, "solutions": [chosen]}


@pytest.fixture
def viewer(visit, cli, tmp_path):
    small = [node(None, "q"), node(0, "weak", 0.1, pruned=True), node(0, NASTY, 0.9)]
    small += [node(0, "twin", 0.8, merged_into=2), node(3, "done", finished=True)]
    large = [node(None, "big"), *(node((n - 1) // 4, f"step {n}") for n in range(1, 10_000))]
    thoughts = ["Let me see.", *(f"thought {n}" for n in range(8)), "</think>", "The answer is 1."]
    long = [node(None, "deep"), *(node(n, text) for n, text in enumerate(thoughts))]
    trees = [tree("a", True, small, 4), tree("b", False, large, 9999), tree("c", False, long, 11)]
    write_jsonl(tmp_path / "t.jsonl", [*trees[:2], trees[2] | {"tier": "thinking"}])
    assert "shows 3 trees" in cli("view", "t.jsonl").out
    page = visit(tmp_path / "trees.html")

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return [text[2:] for text in page.locator("#rows .step").all_text_contents()]

    return page, after


def test_the_viewer_folds_copies_and_says_why_a_sibling_won(viewer):
    page, after = viewer
    assert after() == ["q", "twin", "done", "weak"]  # the member that the solution has
    assert page.locator("#rows .fate").all_text_contents() == ["", "", "chosen", "pruned"]
    assert page.locator("#node-3 .figure").all_text_contents() == ["×2", "0.900", "0.125", "3"]
    assert page.locator("#rows .chosen").count() == 3
    assert {"pruned", "merged", "value", "visits"} <= {
        *re.findall(r"\w+", page.inner_text("#legend"))
    }
    after("ArrowDown")
    assert page.text_content("#why").startswith(
        "The search went on with this, and not with “weak”. The former has the higher value, "
        "0.900 against 0.100."
    )
    assert after("ArrowLeft") == ["q", "twin", "weak"]
    assert after("m") == ["q", "twin", NASTY, "weak"] and "weak" in page.text_content("#why")
    assert after("p") == ["deep", "[10 steps of thinking] Let me see.", "The answer is 1."]
    assert "the tier 'thinking'" in page.text_content("#note")
    assert "thought 3" not in after("c") and "thought 3" not in page.inner_text("#path")
    assert len(after("t")) == 12 and "thought 3" in page.inner_text("#path")


def test_a_replay_marks_what_it_expands_and_keeps_it_in_view(viewer):
    page, after = viewer
    assert after("[") == ["q", "twin", "weak"]
    assert page.locator("#rows .expanding").get_attribute("id") == "node-0"
    assert page.locator("#rows .new").count() == 2 and after("[") == ["q"]
    after(" ")
    page.wait_for_selector("#node-4")
    after("n", "[")
    expect(page.locator("#node-2498.expanding")).to_be_in_viewport()
    assert len(after("c", "End")) < 60  # only the rows in view are drawn
    assert "10000 rows for 10000 nodes" in page.text_content("#status")


def test_the_keys_work_after_any_click_and_the_address_keeps_the_place(viewer):
    page, after = viewer
    for control in ("#thinking", "#frame", "#play", "aside", "#problem"):
        page.click(control)
        page.keyboard.press("Escape")
        after("c", "Home", "ArrowDown")
        assert page.get_attribute("#tree", "aria-activedescendant") == "node-3", control

    after("n", "c", "w")
    assert page.locator("option").count() == 2 and page.text_content("#path").endswith("step 9999")
    page.wait_for_url(re.compile(r"#problem=b&node=9999&wrong=1&thinking=1$"))
    page.reload()
    assert page.is_checked("#wrong") and page.locator("#node-9999").is_visible()
    assert page.get_attribute("#tree", "aria-activedescendant") == "node-9999"

    page.set_viewport_size({"width": 800, "height": 700})
    assert page.evaluate(f"[document.documentElement].every({FITS})")
    assert page.locator("#tree").bounding_box()["width"] == 800


def explanations(page):
    """Of each row, by its node, reached by keys alone."""
    told = {}
    page.keyboard.press("Home")
    while (at := int(page.get_attribute("#tree", "aria-activedescendant")[5:])) not in told:
        told[at] = page.text_content("#why")
        page.keyboard.press("ArrowDown")
    return told


@pytest.mark.parametrize("method", ["beam", "mcts-simulate"])
def test_explanations_agree_with_the_search_at_each_moment(models, visit, tmp_path, method):
    search = {"beam": 2, "width": 3, "rounds": 8, "max_tokens": 24, "step_tokens": 4}
    saved = Solver(*models(), method=method, merge="none", **search).solve("q", keep_tree=True).tree
    write_jsonl(tmp_path / "t.jsonl", [saved])
    write_viewer(tmp_path / "t.jsonl", tmp_path / "t.html", 1, False)
    (page := visit(tmp_path / "t.html")).set_viewport_size({"width": 800, "height": 700})
    told, steps = explanations(page), saved.children()
    parents = [node["parent"] for node in saved["nodes"]]
    first = next(parent for parent in parents if parent in steps)
    assert told[first].startswith("The search went on with this")
    assert ("By the end, they had" in told[first]) == (method != "beam")
    assert not any(re.search(r"([\d.]{5}) against \1\.$", one) for one in told.values())
    for node in {*steps} - {*parents}:
        assert "went on with this" not in told[node]

    page.keyboard.type("[" * len(saved["nodes"]) + "]")
    early = explanations(page)
    assert all("gone on with neither" in early[node] for node in steps)
    assert not re.search("visits|pruned|chosen", "".join(early.values()) + page.inner_text("#rows"))


def test_the_report_shows_what_a_search_without_an_answer_sampled(models, visit, cli, tmp_path):
    init(tmp_path, "smoke")
    change_params(tmp_path, {"rounds": {}, "baselines": {}})
    solver, problems = Solver(*models(), budget=9, step_tokens=2), [Problem("q", "77", "a")]
    journal = solve_resumably(solver, problems, tmp_path / "j", "beam", "without candidates")
    about = {"method": "beam", "split": "test", "seeds": [0], "settings": {}}
    save_run(layout.RUNS / "beam", about, {0: journal}, str.__eq__, False)
    cli("report")
    (page := visit(tmp_path / layout.PAGE)).click("#wrong a")
    expect(page.locator("#note")).to_contain_text("because the budget ran out")
    assert page.locator("#rows .row").count() > 2
    page.goto(page.url.partition("#")[0] + "#problem=unheard-of")
    expect(page.locator("#note")).to_contain_text("no problem “unheard-of”")


def test_a_right_candidate_that_was_outvoted_is_marked(visit, cli, tmp_path):
    store(tmp_path, workspace(tmp_path), "weighted", [[("2", 0.9), ("1", 0.1), ("3", 0.2)]])
    cli("report")
    (page := visit(tmp_path / layout.PAGE)).click("#wrong a")
    expect(page.locator("#rows .right .step")).to_have_text("So 1.")


def test_real_trees_open_and_other_files_are_refused_by_line(models, visit, tmp_path):
    solver = Solver(*models(), method="mcts-simulate", rounds=6, max_tokens=24, step_tokens=6)
    saved = solver.solve("q", keep_tree=True).tree
    write_jsonl(path := tmp_path / "t.jsonl", [saved])
    write_viewer(path, tmp_path / "t.html", 1, False)
    assert f"for {len(saved['nodes'])} nodes" in visit(tmp_path / "t.html").text_content("#status")
    for line in ("{}", json.dumps(tree("a", True, [node(0, "its own parent")], 0))):
        path.write_text(f"\n{line}")
        with pytest.raises(InputError, match="line 2: not a saved tree"):
            write_viewer(path, tmp_path / "t.html", 1, False)
