"""Try the model on a few training problems, and write the grader and prompt into params.yaml."""

import math
from collections.abc import Sequence
from pathlib import Path

from branchwise.data.lessons import golds_are_replies
from branchwise.errors import InputError
from branchwise.files import Row, write_json
from branchwise.models.cards import PolicyCard
from branchwise.models.loading import load_tokenizer
from branchwise.progress import aside, notice
from branchwise.search.keys import problem_key
from branchwise.search.methods.sample import SAMPLES
from branchwise.solver.choosing import choose
from branchwise.solver.solver import Solver
from branchwise.solver.thinking import REPLY_TOKENS, USUAL_THINKING
from branchwise.stages.memory import check_memory
from branchwise.stages.runtime import StageRun
from branchwise.stages.trial_prompts import Tried, best_prompt, run_off, try_prompt
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.ledger import Ledger
from branchwise.tasks.problem import Problem
from branchwise.tasks.prompts import PLAIN, POSING_KEYS, own_examples, prompts_for
from branchwise.tasks.reading import read_problems
from branchwise.tasks.registry import TaskSettings, likeliest_grader, load_task
from branchwise.tasks.splits import Located, make_splits, task_of_split
from branchwise.workspace import layout
from branchwise.workspace.editing import change_params
from branchwise.workspace.params import Params
from branchwise.workspace.sections import SearchRun, TrialSettings
from branchwise.workspace.solving import keeping_draws
from branchwise.workspace.timing import Pace, held_out_sizes

LEAST_ROOM, MEASURED = 256, 1000  # tokens of a solution, and problems whose own are measured
SAMPLES_SHOWN = 3
_SAMPLING = ("rollouts.sampling", "search")  # the sections that say how the policy is sampled
THINKING, THINKING_TOKENS = "thinking", 2048  # that prompt's name, and the most that it may think
THINKING_SHARE = 0.2  # of `hours`, that trying it may take
AS_TRAINED = "as trained"  # the name of the prompt in the card of a model that we stored
TO_GO_ON = "To go on anyway, set `trials: {}` in params.yaml."


def run_trial(params: Params, settings: TrialSettings) -> tuple[Row, Row]:
    """The keys that it chose for params.yaml, and what it measured. It changes none that is set."""
    splits = _splits(params)
    needs_gold = load_task(params.task).needs_gold
    lack = load_task(params.task).grader.lack
    train = [
        p for _, p in splits["train"] if (p.gold is not None or not needs_gold) and not lack(p)
    ]
    if not train:
        raise InputError("trial: no training problem has an answer; check data.columns")
    changes: Row = {}
    custom = params.task.name == "custom"
    if custom and not params.task.grader:
        changes["grader"] = likeliest_grader([str(problem.gold) for problem in train])
        notice(f"trial: the answers suit the grader `{changes['grader']}`")
    asked = params.task.model_copy(update=changes)
    task = load_task(asked)

    model = str(params.base.model)
    codec = Codec(task.format, load_tokenizer(model, params.base.trust_remote_code))
    if asked.thinking is None and codec.always_thinks:
        changes["thinking"] = True
        task = load_task(asked := params.task.model_copy(update=changes))
    room = {} if task.format.thinking else _room_for_solutions(params, train, codec)
    # Those that may serve as worked examples are not among those tried.
    shown = own_examples(train)
    others = [problem for problem in train if problem not in shown]
    # Variants of one problem lie together. And as the data grows, most of these stay the same.
    others.sort(key=lambda p: problem_key(params.seed, p.question))
    problems = others[: settings.problems]
    formats, whole = {"as set": task.format}, golds_are_replies(train)
    if choosing := custom and not asked.model_dump(include=POSING_KEYS, exclude_none=True):
        formats = {
            name: task.format.model_copy(update={key: getattr(form, key) for key in POSING_KEYS})
            for name, form in prompts_for(str(asked.grader), task.grader, shown, whole).items()
            if not (task.format.thinking and form.shots)
        } | _as_trained(model, asked)
    sampling: Row = {"n": settings.samples, "seed": params.seed} | room | params.rollouts.sampling
    if changes.get("thinking") and "max_tokens" in sampling:
        sampling["max_tokens"] += USUAL_THINKING
    sampling.setdefault("trust_remote_code", params.base.trust_remote_code)
    sampling["batch"] = max(sampling.get("batch", 0), settings.problems)
    method = "greedy" if settings.greedy else "sample"
    solver = Solver(model, task=task, method=method, **keeping_draws(sampling))
    tried = {name: try_prompt(solver, name, form, problems) for name, form in formats.items()}
    finalists = run_off(solver, tried, others[settings.problems :])
    name = best_prompt(finalists)
    if asked.thinking is None and codec.is_told_not_to_think and tried[name].samples:
        plain = formats.get("instruction", formats[name])
        if thought := _try_thinking(params, solver, plain, problems, tried[name]):
            tried[THINKING] = thought
            name = choose({one: tried[one].showing for one in (name, THINKING)})
    best = tried[name]
    can_learn = params.adapting.teacher or any(p.solutions or p.gold for p in train)
    if not (params.rungs and can_learn and best.samples):
        _refuse_hopeless(best, settings, problems)
    elif best.pass_rate < settings.least:
        notice(
            f"trial: hardly a sample is right, so all rests on training.{_shown(best, problems)}"
        )
    if choosing:
        form, usual = best.format.model_dump(mode="json"), task.format.model_dump(mode="json")
        own = {key for key in form if form[key] != usual[key]} if name == AS_TRAINED else ()
        changes |= {key: form[key] for key in form if key in {"prompt", "examples", *own}}
    if name == THINKING:
        changes["thinking"], room = True, {}
    sizes = {split: len(own[: params.data.limit.get(split)]) for split, own in splits.items()}
    changes = {f"task.{key}": value for key, value in changes.items()}
    if name == THINKING:
        limits = _thinking_limits(solver).items()
        changes |= {f"{at}.{key}": most for at in _SAMPLING for key, most in limits}
    elif changes.get("task.thinking"):
        changes |= _room_to_think(params)
    if params.rungs:
        seconds, to_come = (
            3600 * params.hours,
            "The run will take at most about {}, and then its test.",
        )
        changes |= _for_rungs(params, best, room, chose_prompt=choosing and name != AS_TRAINED)
    else:
        seconds = _sampling_seconds(params, best, sizes)
        to_come = "Sampling and search will take about {} on this machine, and the other stages a "
        to_come += "few minutes."
    tried |= finalists
    notice(
        f"trial: {tried[name].pass_rate:.0%} of the samples are right with the prompt `{name}`. "
        + to_come.format(_duration(seconds))
    )
    prompts = {
        n: {"pass_rate": one.pass_rate, "tokens": one.tokens, "problems": len(one.results)}
        for n, one in tried.items()
    }
    figures = {"problems": len(problems), "prompts": prompts, "chosen": name, "seconds": seconds}
    return changes, figures


def _as_trained(model: str, asked: TaskSettings) -> dict[str, StepFormat]:
    """A fine-tuned model may be lost with any other prompt."""
    card = PolicyCard.find(model)
    form = asked.format(StepFormat.of(card.task)) if card and card.task else None
    if not form or form.thinking != bool(asked.thinking):
        return {}
    return {AS_TRAINED: form.model_copy(update={"examples": form.examples[: form.shots]})}


def _try_thinking(
    params: Params, solver: Solver, plain: StepFormat, problems: Sequence[Problem], best: Tried
) -> Tried | None:
    """Unless that would take much of the run's time."""
    a_token = Pace.of([result.row() for result in best.results], best.seconds).sample / best.tokens
    seconds = a_token * best.samples * THINKING_TOKENS / 2
    if params.rungs and seconds > THINKING_SHARE * 3600 * params.hours:
        notice(f"trial: thinking is not tried, as that alone would take about {_duration(seconds)}")
        return None
    thinker = solver.variant(**_thinking_limits(solver))
    return try_prompt(thinker, THINKING, TaskSettings(thinking=True).format(plain), problems)


def _thinking_limits(solver: Solver) -> Row:
    """Those that it is tried with, and that the run's time is then planned for."""
    budget = THINKING_TOKENS if solver.settings.host.takes_tokens else None
    return {"thinking_budget": budget, "max_tokens": THINKING_TOKENS + REPLY_TOKENS}


def _room_to_think(params: Params) -> Row:
    """A recipe's `max_tokens` is made for a reply."""
    sections = {"rollouts.sampling": params.rollouts.sampling, "search": params.search}
    limits = {key: own["max_tokens"] for key, own in sections.items() if "max_tokens" in own}
    return {f"{key}.max_tokens": most + USUAL_THINKING for key, most in limits.items()}


def _room_for_solutions(params: Params, train: Sequence[Problem], codec: Codec) -> Row:
    """A `max_tokens` within which a model can write what the rungs will teach it."""
    if not params.rungs or "max_tokens" in params.rollouts.sampling | params.search:
        return {}
    texts = [text for p in train[:MEASURED] for text in p.solutions or [p.gold or ""]]
    lengths = sorted(len(codec.tokenizer.tokenize(text)) for text in texts)
    nearly_longest = lengths[int(0.98 * len(lengths))]
    return {"max_tokens": max(LEAST_ROOM, math.ceil(1.5 * nearly_longest))}


def _for_rungs(params: Params, best: Tried, room: Row, chose_prompt: bool) -> Row:
    changes = {f"{at}.{k}": v for at in _SAMPLING for k, v in room.items()}
    if chose_prompt and params.adapting.prompt is None:
        changes["adapting.prompt"] = PLAIN  # a trained model needs no instruction
    pace = Pace.of([result.row() for result in best.results], best.seconds)
    for split, most in held_out_sizes(params, pace).items():
        if split not in params.data.limit and split not in params.data.files:
            changes[f"data.limit.{split}"] = most
    return changes


def _shown(tried: Tried, problems: Sequence[Problem]) -> str:
    """A few wrong samples, each on lines of its own."""
    pairs = zip(problems, tried.results, strict=True)
    wrong = [(p, r.candidates[0]) for p, r in pairs if r.candidates and not r.candidates[0].correct]
    return "".join(
        f"\n  question: {problem.question!r:.200}\n    sample: {one.solution!r:.400}"
        + (f"\n      gold: {problem.gold!r:.200}" if problem.gold else "")
        for problem, one in wrong[:SAMPLES_SHOWN]
    )


def _splits(params: Params) -> dict[str, Located]:
    """As the next stages will make them. Until a grader is chosen, answers are read as text."""
    undecided = params.task.name == "custom" and not params.task.grader
    task = load_task(params.task.model_copy(update={"grader": "text"} if undecided else {}))
    read = {
        split: list(read_problems(Path(file), task_of_split(split, task), params.data.columns))
        for split, file in params.data.files.items()
    }
    ledger = Ledger.load(layout.LEDGER, params.drawing)
    return make_splits(task, params.data, read, params.split_seed, ledger)


def _refuse_hopeless(tried: Tried, settings: TrialSettings, problems: Sequence[Problem]) -> None:
    """A verifier learns from problems that have both right and wrong samples."""
    found = f"trial: {tried.pass_rate:.0%} of {tried.samples} samples are right"
    if tried.pass_rate > settings.most:
        raise InputError(
            f"{found}, so a verifier would see too few mistakes, and search has little to gain. "
            f"Use harder problems or a smaller base.model. {TO_GO_ON}"
        )
    if tried.pass_rate >= settings.least:
        return
    pairs = [(p, c) for p, r in zip(problems, tried.results, strict=True) for c in r.candidates]
    answered = [(problem, one) for problem, one in pairs if one.answer is not None]
    if not pairs:
        advice = f"No question could be asked: their status is {tried.results[0].status}."
    elif len(answered) < len(pairs) / 2:
        advice = (
            f"{len(pairs) - len(answered)} of them end without an answer: raise max_tokens under "
            "rollouts.sampling and search, or write a task.prompt that asks for less."
        )
    elif answered[0][0].gold is None:
        advice = "Check the grader with `branchwise grade`, or use a stronger base.model."
    else:
        problem, one = answered[0]
        advice = (
            f"To {problem.question!r:.200} the model answered {one.answer!r:.60}, and the gold is "
            f"{problem.gold!r:.60}. If that is right, change task.grader; if the question is "
            "incomplete, check data.columns. Otherwise use a stronger base.model, or easier "
            "problems."
        )
    notice(f"trial: these are some of the samples.{_shown(tried, problems)}")
    raise InputError(f"{found}, too few for a verifier to learn from. {advice} {TO_GO_ON}")


def _sampling_seconds(params: Params, tried: Tried, sizes: dict[str, int]) -> float:
    """From the trial's speed. A problem costs its prompt once, and then its samples."""
    forwarded = sum(result.tokens.policy_forward + result.replayed for result in tried.results)
    prompt = max(forwarded - tried.tokens * tried.samples, 0) / len(tried.results)
    stored = {split: pool.samples for split, pool in params.pools.items()}
    stored |= {"train": params.rollouts.samples, "validation": params.rollouts.validation_samples}
    work: list[tuple[str, float]] = [*stored.items()]  # splits, with the samples of a problem
    for name in params.searches:
        parts = params.plain_searches(name, params.search_settings(name))
        # Any of several candidates may win; the first stands for it.
        runs = [*(one | {"split": "validation"} for one in parts if len(parts) > 1), parts[0]]
        for run in map(SearchRun.parse, runs):
            replayed = stored.get(run.split, 0) * (run.method == "sample" and bool(params.pools))
            work.append((run.split, _samples_worth(run, tried.tokens) - replayed))
    tokens = sum(sizes[split] * (prompt + n * tried.tokens) for split, n in work if n > 0)
    return tokens * tried.seconds / max(forwarded, 1)


def _samples_worth(run: SearchRun, length: float) -> float:
    """Roughly how many whole samples' tokens a search draws."""
    usual = {"greedy": 1, "sample": run.n or SAMPLES}.get(run.method, run.beam * run.width)
    return min(usual, (run.budget or math.inf) / max(length, 1))


def _duration(seconds: float) -> str:
    minutes = math.ceil(seconds / 60)
    return f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes} minute{'s' * (minutes > 1)}"


def main(run: StageRun) -> None:
    params = run.params
    check_memory(params)
    changes, figures = run_trial(params, params.trials[run.entry])
    if changes:
        change_params(Path(), changes)
        aside(f"trial: {', '.join(changes)} are now in {layout.PARAMS}, where you can change them")
    figures["took"] = run.seconds
    write_json(layout.TRIALS / f"{run.entry}.json", {"format_version": 1} | figures)
