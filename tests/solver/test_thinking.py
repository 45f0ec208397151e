"""Thinking, and steps as models write them, on a model that recites what it is told to."""

import copy
import json
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from served import served
from workspaces import write_problems

from branchwise import InputError, Problem, Solver, fit_goal
from branchwise.api.fitting import fit_curve
from branchwise.cli.options import workspace_for
from branchwise.cli.solvers import build_solver
from branchwise.engine.cache import CachedRunner
from branchwise.search.declaration import METHODS
from branchwise.search.node import Step, Value
from branchwise.server.texts import Parted
from branchwise.solver import thinking_exit
from branchwise.stages.trial import run_trial
from branchwise.tables import rows_of
from branchwise.tasks.format import STATED_ANSWER, Codec, Ending, StepFormat
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.thinking import OTHER_MARKS, split_thinking
from branchwise.workspace import layout
from branchwise.workspace.create import recipe_params
from branchwise.workspace.editing import change_params
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import evaluations

THOUGHT = "<think>\nThe answer is 4.\nNo, it is 5.\n</think>\n\nThe answer is 5."
SWITCH = tiny.CHAT_TEMPLATE + "{% if not enable_thinking %}<think></think>{% endif %}"
OPENING = tiny.CHAT_TEMPLATE + "<think>\n"


def codec_of(template=tiny.CHAT_TEMPLATE, controls=(), **format):
    words = copy.deepcopy(tiny.tokenizer())
    words.chat_template = template
    words.add_special_tokens({"additional_special_tokens": [*controls]})
    return Codec(StepFormat(**format), words)


def recited(words, replies, texts):
    rows = torch.full((len(texts), 1, len(words)), -1e4)
    for row, text in zip(rows, texts, strict=True):
        cue = max((c for c in replies if c and c in text), key=text.rindex, default="")
        said = text[text.rindex(cue) + len(cue) :] if cue else text
        rest = replies[cue][len(said) :]
        row[0, words.encode(rest[:1] or "<end>")[0]] = 0
    return rows


@pytest.fixture
def reciter(models, tmp_path):
    """A chat model with a verifier. `replies` maps how a solution begins to how it goes on."""

    def solver(replies, template=tiny.CHAT_TEMPLATE, **settings):
        policy = tiny.make_policy(tmp_path)
        (words := codec_of(template).tokenizer).save_pretrained(policy)
        solver = Solver(policy, lambda question, solution: 0.5, **{"method": "greedy"} | settings)
        start = len(solver.engine.policy.codec.prompt("q"))

        def logits(cursors):
            return recited(words, replies, [words.decode(one.tokens[start:]) for one in cursors])

        solver.engine.policy.runner.logits = logits
        return solver

    return solver


@pytest.mark.parametrize("method", METHODS)
def test_no_method_ends_inside_the_thinking_even_where_the_task_ends_at_an_answer(reciter, method):
    solver = reciter({"": THOUGHT + "\nMore."}, method=method, task={"final": STATED_ANSWER}, n=1)
    result = solver.solve("q")
    assert (result.solution, result.answer) == (THOUGHT, "5")


def test_a_stated_answer_ends_a_step_that_is_short_of_its_least_length():
    codec = Codec(StepFormat(least_step=99), tiny.tokenizer())
    assert codec.ending(codec.tokenizer.encode("The answer is 4.\n"), 0) is Ending.SOLUTION


def test_a_chat_model_may_correct_itself(reciter):
    assert reciter({"": "The answer is 4.\nSorry.\nThe answer is 5."}).solve("q").answer == "5"


def test_thinking_that_the_prompt_opened_and_the_model_never_closed_is_no_answer(reciter):
    assert reciter({"": "The answer is 4."}, OPENING).solve("q").status == "no_answer"
    assert reciter({"": THOUGHT[8:]}, OPENING).solve("q").solution == THOUGHT


def test_a_model_that_is_told_not_to_think_says_so_once(reciter, capsys):
    for _ in range(2):
        quiet = reciter({"": ""}, SWITCH)
    assert capsys.readouterr().err.count("can think") == 1
    thinker = reciter({"": ""}, SWITCH, thinking=True, task="gsm8k")
    assert "<think>" in quiet.engine.policy.codec.prompt_text("q")
    assert "<think>" not in thinker.engine.policy.codec.prompt_text("q")
    assert (thinker.task.format.separator, thinker.settings.depth) == ("\n\n", None)


@pytest.mark.parametrize("task", ["gsm8k", "mawps", "prontoqa"])
def test_examples_without_thinking_are_left_out_unless_they_are_asked_for(task):
    def shots(**settings):
        return load_task(TaskSettings(name=task, **settings)).format.shots

    assert shots() > 0 and shots(thinking=True) == 0 and shots(thinking=True, shots=1) == 1


ENDLESS = {"": "<think>\n" + "Hm.\n" * 99, "</think>\n\n": "The answer is 5."}


@pytest.mark.parametrize(
    "settings", [{"method": m} for m in METHODS] + [{"method": "beam", "step_tokens": 3}], ids=str
)
def test_a_spent_thinking_budget_still_answers(reciter, settings):
    result = reciter(ENDLESS, thinking_budget=18, n=1, **settings).solve("q")
    assert result.solution == ENDLESS[""][:18] + "\n</think>\n\nThe answer is 5."


def test_forced_tokens_are_counted_and_keep_to_every_limit(reciter):
    solver = reciter(ENDLESS, thinking_budget=18)
    whole = solver.solve("q")
    assert whole.tokens.sampled == whole.candidates[0].tokens
    for budget in range(1, whole.tokens.sampled, 3):
        assert solver.variant(method="sample", budget=budget).solve("q").tokens.sampled == budget
    assert solver.variant(thinking_budget=999, max_tokens=120).solve("q").answer == "5"
    direct = reciter({"": "It is so.\nIt is so.\nThe answer is 5."}, thinking_budget=4).solve("q")
    assert direct.solution == "It is so.\nIt is so.\nThe answer is 5."


@pytest.mark.parametrize("method", ["greedy", "beam"])
def test_thinking_that_ends_too_soon_is_extended(reciter, method):
    hasty = {"": "<think>\nIt is 4.\n</think>\n4", "Wait,": " no.\n</think>\nThe answer is 5."}
    result = reciter(hasty, least_thinking=25, method=method, width=1).solve("q")
    assert result.solution == "<think>\nIt is 4.\nWait, no.\n</think>\nThe answer is 5."
    assert 0 < result.tokens.sampled - result.candidates[0].tokens < 12


def test_a_model_that_always_thinks_gets_room_unless_it_is_given_a_limit(reciter):
    assert reciter({"": ""}, OPENING, task="gsm8k").settings.max_tokens > 8000
    assert reciter({"": ""}, OPENING, task="gsm8k", max_tokens=99).settings.max_tokens == 99
    assert reciter({"": ""}, SWITCH, task="gsm8k").settings.max_tokens < 1000


def test_a_template_gets_its_switch_under_either_name_and_any_further_arguments():
    template = tiny.CHAT_TEMPLATE + "{{ thinking }} {{ reasoning_effort }}"
    format = StepFormat(thinking=True, template={"reasoning_effort": "low"})
    codec = Codec(format, codec_of(template).tokenizer)
    assert codec.prompt_text("q").endswith("True low")
    with pytest.raises(InputError, match="not an argument"):
        StepFormat.parse({"template": {"chat_template": "{{ 1 }}"}})


CUE = "The answer is \\boxed{"
LINES = ["Let me see.\n", "It may be 4.\n", "No, it is 5.\n", "Yes, it is.\n", "I check it.\n"]
PONDERING = {"": "<think>\n" + "".join(LINES) + "It holds.\n</think>\n\nThe answer is 5."}
PONDERING |= {
    f"{line}\n</think>\n\n{CUE}": f"{n}}}. And here is why."
    for line, n in zip(LINES, "34555", strict=True)
}
EXIT = {"thinking_exit": "agreement", "exit_every": 10}


def exited_after(count, answer="5"):
    return "<think>\n" + "".join(LINES[:count]) + f"\n</think>\n\n{CUE}{answer}}}"


@pytest.mark.parametrize("method", ["greedy", "sample", "beam", "mcts-alpha"])
def test_thinking_ends_once_forced_answers_agree(reciter, method):
    result = reciter(PONDERING, method=method, n=1, **EXIT).solve("q")
    assert (result.solution, result.answer) == (exited_after(4), "5")
    assert [look["answer"] for look in result.candidates[0].looks] == [*"3455"]


def test_answers_that_are_thrown_away_count_and_keep_to_a_budget(reciter):
    solver = reciter(PONDERING, **EXIT)
    result = solver.solve("q")
    (trace,) = result.candidates
    wasted = sum(look["forced"] for look in trace.looks[:-1])
    assert result.tokens.sampled == result.tokens.unique == trace.tokens + wasted and wasted > 40
    assert solver.variant(exit_agreeing=1).solve("q").solution == exited_after(1, "3")
    for budget in range(1, result.tokens.sampled + 60, 7):
        for method in ("sample", "beam"):
            assert solver.variant(method=method, budget=budget).solve("q").tokens.sampled <= budget


def test_a_probe_ends_the_thinking_without_forcing_answers_before(reciter):
    solver = reciter(PONDERING, **EXIT | {"thinking_exit": "probe"})
    solver.engine.verifier.score = lambda wanted: [Value(n.length / 45) for n, _ in wanted]
    result = solver.solve("q")
    assert result.solution == exited_after(3)
    assert result.tokens.sampled == result.candidates[0].tokens


@pytest.mark.parametrize("loop", ["Hm, no.\n", "and so on "])
def test_a_loop_is_ended_with_room_for_the_reply(reciter, loop, monkeypatch):
    monkeypatch.setattr(thinking_exit, "LOOP_TOKENS", 16)
    replies = {"": "<think>\n" + loop * 99, "</think>\n\n": "The answer is 5."}
    result = reciter(replies, thinking_exit="agreement", step_tokens=20).solve("q")
    assert result.answer == "5" and result.tokens.sampled < 120
    monkeypatch.undo()
    assert reciter(replies, thinking_exit="agreement", max_tokens=160).solve("q").answer == "5"


def test_a_recorded_trace_replays_every_threshold(reciter):
    solver, problems = reciter(PONDERING, **EXIT), [Problem("q", "5")]
    whole, *points = fit_curve(solver, problems, {}).curve.points
    assert whole.tokens[0] == solver.variant(**whole.settings).solve("q").tokens.sampled
    live = solver.variant(**points[3].settings).solve(problems[0])
    assert (points[3].right[0], points[3].tokens[0]) == (live.correct, live.tokens.sampled)


def test_a_trace_that_is_drawn_in_parts_is_the_one_that_is_drawn_whole(models):
    solver = Solver(models()[0], method="sample", n=4, max_tokens=40, task={"final": "(?!)"})
    whole, parts = (
        [one.solution for one in own.solve("What is 1 plus 2?").candidates]
        for own in (solver, solver.variant(least_thinking=30))
    )
    assert whole == parts and any("\n" in text.strip() for text in whole)


def test_the_cache_keeps_a_trace_between_its_parts(models):
    solver = Solver(models()[0], method="sample", n=1, thinking_exit="agreement", step_tokens=4)
    search = solver.search(tree := solver.tree(tiny.QUESTIONS[0]))
    assert next(search).draws
    search.send([[Step((7, 8), "ab", closed=False)]])
    assert [*tree.root.step.tokens, 7, 8] in tree.live_paths()


def test_full_thinking_replays_a_recorded_trace(reciter, tmp_path):
    solver = reciter(PONDERING, keep_draws=tmp_path / "draws", **EXIT)
    solver.solve("q")
    full = solver.variant(thinking_exit="none")
    assert not full.solve("q").replayed
    recorded = solver.variant(seed=1, exit_confidence=1).solve("q")
    again = full.variant(seed=1).solve("q")
    assert again.solution == recorded.solution and again.replayed == again.tokens.sampled


def test_a_stream_shows_no_answer_that_is_thrown_away(reciter):
    with served(reciter(PONDERING, **EXIT)) as (client, _):
        chunks = client.completions.create(model="branchwise", prompt="q", stream=True)
        pieces = [chunk.choices[0].text for chunk in chunks]
    assert "".join(pieces) == exited_after(4) and len(pieces) > 9


@pytest.mark.parametrize(
    ("steps", "format"),
    [
        (
            [
                "Pens:\n",
                "\\[\n3 * 4\n\\]\n",
                "\n$$\n1\n$$\n",
                "Or $$2$$\n",
                "It costs $$4.\n",
                "Done",
            ],
            {},
        ),
        (["So:\n", "  ```py\n  a\n\n      b\n  ```\n", "\n\n \nDone"], {}),
        (["\\begin{align*}\na\n\nb\n\\end{align*}\n\n", "Done"], {"separator": "\n\n"}),
        (["Hm.\n\nSo, it is so.\n\n", "Yes.\n\nDone"], {"separator": "\n\n", "least_step": 9}),
    ],
)
def test_blocks_and_short_paragraphs_are_one_step_in_training_and_in_search(steps, format):
    codec, found, step = codec_of(**format), [], []
    assert codec.split("".join(steps)) == steps
    for token in (token for letter in "".join(steps) for token in codec.tokenizer.encode(letter)):
        if codec.ending(step := [*step, token], 0) is Ending.STEP:
            found, step = [*found, codec.text(tuple(step))], []
    assert found == steps[:-1]


def test_training_text_is_what_the_model_would_write_after_its_prompt():
    assert "".join(codec_of(OPENING).split(THOUGHT)) == THOUGHT[8:]
    assert "".join(codec_of(OPENING).split("5")) == "</think>\n\n5"
    assert "".join(codec_of(SWITCH).split(THOUGHT)) == "The answer is 5."
    assert "".join(codec_of(SWITCH, thinking=True).split(THOUGHT)) == THOUGHT


@pytest.mark.parametrize(
    "controls",
    [
        ["<think>", "</think>"],
        ["[THINK]", "[/THINK]"],
        ["<|channel>", "<channel|>"],
        ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"],
    ],
    ids=lambda controls: controls[0],
)
def test_marks_that_are_control_tokens_survive_decoding(controls):
    codec = codec_of(controls=controls)
    tokens = codec.solution(THOUGHT)
    assert OTHER_MARKS.get(controls[0], controls)[1] in codec.tokenizer.decode(tokens)
    assert codec.whole_text(tokens) == THOUGHT
    assert all(THOUGHT.startswith(codec.whole_text(tokens[:end])) for end in range(len(tokens)))
    assert sum(codec.steps(codec.split(THOUGHT), foreign=True), ()) == tuple(tokens)


def test_a_separator_typed_with_escapes_splits(cli, models, monkeypatch):
    seen = []
    monkeypatch.setattr("branchwise.cli.solve.solve_one", lambda solver, *_: seen.append(solver))
    for key in ("separator", "task.separator"):
        cli(
            "solve",
            "q",
            "--policy",
            models()[0],
            "--set",
            f"{key}=\\n\\n",
            "--set",
            "thinking=true",
        )
    assert {(s.task.format.separator, s.task.format.thinking) for s in seen} == {("\n\n", True)}


@given(
    st.sampled_from([THOUGHT, THOUGHT[:30], "<thin", "a <think> b"]), st.sets(st.integers(0, 70))
)
def test_a_stream_is_parted_as_its_whole_text_is(text, cuts):
    parted, bounds = Parted(), [0, *sorted(cuts), None]
    news = [parted.more(text[bounds[n] : bounds[n + 1]]) for n in range(len(bounds) - 1)]
    thinking, reply = map("".join, zip(*news, parted.more("", is_last=True), strict=True))
    assert (thinking, reply) == split_thinking(text)[:2]


def test_the_server_gives_thinking_apart_from_the_reply(reciter):
    asked = {"model": "branchwise", "messages": [{"role": "user", "content": "q"}], "stop": "No"}
    expected = split_thinking(THOUGHT)[:2]
    with served(reciter({"": THOUGHT})) as (client, _):
        message = client.chat.completions.create(**asked).choices[0].message
        assert (message.reasoning_content, message.content) == expected
        deltas = [c.choices[0].delta for c in client.chat.completions.create(**asked, stream=True)]
        streamed = (
            "".join(getattr(d, key, "") for d in deltas) for key in ("reasoning_content", "content")
        )
        assert tuple(streamed) == expected
        response = client.responses.create(model="branchwise", input="q")
        assert (response.output[0].content[0].text, response.output_text) == expected
        with client.responses.stream(model="branchwise", input="q", store=True) as stream:
            events = [*stream]
        assert expected == tuple(
            "".join(event.delta for event in events if event.type == f"response.{part}.delta")
            for part in ("reasoning_text", "output_text")
        )
        again = {"role": "user", "content": "q"}
        assert client.chat.completions.create(
            **asked | {"messages": [again, message, again]}, max_tokens=1
        )
        assert client.responses.create(
            model="branchwise", input=[*response.output, again], max_output_tokens=1
        )


@pytest.fixture
def thinker(tmp_path, monkeypatch):
    """A model on disk that recites for every solver. Only thinking gets it to 5."""
    policy = tiny.make_policy(tmp_path / "thinker")
    (words := codec_of(SWITCH).tokenizer).save_pretrained(policy)
    replies = PONDERING | {"<think></think>": "The answer is 4."}

    def logits(self, cursors):
        self.hidden(cursors)  # so that probes have states to read
        return recited(
            words, replies, [words.decode(c.tokens).rpartition("assistant:")[2] for c in cursors]
        )

    monkeypatch.setattr(CachedRunner, "logits", logits)
    return policy


@pytest.mark.parametrize("gold, thinks", [(5, True), (4, None)])
def test_the_trial_lets_a_model_think_only_if_that_is_clearly_better(
    thinker, tmp_path, gold, thinks
):
    settings = recipe_params("probe") | {
        "base": {"model": str(thinker)},
        "task": {"prompt": "{question}"},
    }
    settings["data"]["files"]["train"] = str(write_problems(tmp_path / "in.csv", lambda _: gold))
    params = Params.parse(settings | {"trials": {"first": {"problems": 4, "most": 1}}})
    changes, figures = run_trial(params, params.trials["first"])
    assert changes.get("task.thinking") is thinks and [*figures["prompts"]] == [
        "as set",
        "thinking",
    ]
    assert changes.get("search.thinking_budget") == (thinks and 2048)


def test_a_workspace_trains_an_exit_probe_and_fits_both_rules(thinker, cli, tmp_path, monkeypatch):
    file = write_problems(tmp_path / "in.csv", lambda _: 5, 30)
    cli("init", "w", "--recipe", "probe", "--model", thinker, "--data", file, "--grader", "number")
    monkeypatch.chdir("w")
    monkeypatch.setattr("branchwise.tasks.registry.PARAGRAPHS", {})
    think = {"method": "greedy", "thinking": True}
    goal = think | {"exit_every": 10, "wanted_cost": 150}
    searches = {"quick": {"method": "greedy", "verifier": "self-certainty"}, "full": think}
    searches["agreed"] = goal | {"thinking_exit": "agreement"}
    searches["exit"] = goal | {"thinking_exit": "probe", "verifier": "settled"}
    searches["escalated"] = {"escalate": ["quick", "exit"]}
    forced = {"rule": "forced", "problems": 10, "per_problem": 1, "sampling": {"exit_every": 10}}
    settled = {"backbone": "policy", "kind": "process", "step_labels": "forced"}
    changes = {"trials": {}, "task.prompt": "{question}", "search.max_tokens": 20, "pools": {}}
    changes |= {"step_labels": {"forced": forced}, "verifiers": {"settled": settled}}
    change_params(Path(), changes | {"searches": searches, "recommended": "escalated"})
    stages = ["read train", "prepare", "base", "sft", "step_labels forced", "verifier settled"]
    for stage in stages + [f"{kind} {name}" for name in searches for kind in ("choose", "search")]:
        cli("stage", *stage.split())
    labels = next(iter(rows_of(layout.STEP_LABELS / "forced.parquet")))["step_labels"]
    assert labels[:5] == [0, 0, 1, 1, 1]
    cli("stage", "report")
    metrics = json.loads(layout.METRICS.read_text())
    assert {name: run["accuracy"] for name, run in metrics.items()} == dict.fromkeys(
        searches, 1
    ) | {"quick": 0}
    assert metrics["exit"]["tokens"] < metrics["full"]["tokens"] == metrics["agreed"]["tokens"]
    assert "Answer: 5" in cli("solve", "What is 1 plus 4?").out
    assert (
        "<think>"
        in cli(
            "solve",
            "--search",
            "quick",
            "--set",
            "thinking=true",
            "--set",
            "max_tokens=200",
            "What?",
        ).out
    )


def test_the_threshold_that_never_exits_still_closes_a_loop(reciter):
    solver = reciter(ENDLESS, thinking_exit="agreement", max_tokens=160, exit_every=200)
    assert fit_goal(solver, [Problem("q", "5")], wanted_cost=999).solve("q").answer == "5"


def test_runs_without_the_verifier_or_the_method_of_an_exit_still_work(thinker, cli, monkeypatch):
    cli("init", "w", "--recipe", "smoke")
    monkeypatch.chdir("w")
    exits = {"method": "greedy", "thinking": True, "thinking_exit": "probe", "verifier": "value"}
    change_params(Path(), {"searches.beam": exits, "search.max_tokens": 20})
    greedy = evaluations(Params.load())["r1/greedy"].settings
    assert greedy.keys().isdisjoint(["thinking", "thinking_exit"]) and greedy["max_tokens"] == 20
    solver = build_solver(workspace_for(None), policy=str(thinker), method="sample")
    assert solver.task.format.thinking and solver.settings.max_tokens > 8000
