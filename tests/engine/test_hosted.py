"""Hosted APIs, as mocks that follow their documents and the errors that their users report."""

import json
import random
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from rate_limit import DRAWS, LIMITS, RATE
from servers import serving, stream_of
from test_chat import endpoint

from branchwise import InputError, Solver
from branchwise.data.pair_judge import judge_pairs
from branchwise.data.settings import PairSettings
from branchwise.engine.confidence import EVEN
from branchwise.engine.policies import pacing
from branchwise.engine.policies.allowance import allowance_for
from branchwise.progress import notice_once

WORDS = ["Yes", ".", "\n", "The", " answer", " is", " 19", "."]
REASONING, PROMPT = 1500, 20  # tokens


def refusal(message, **more):
    return 400, json.dumps({"error": {"message": message, **more}}).encode()


def reply(body, hidden=0, finish="stop", counts_hidden=True):
    most = body.get("max_completion_tokens") or body["max_tokens"]
    words = WORDS[: max(most - hidden, 0)]
    choices = [{"delta": {"content": word}} for word in words]
    for number, choice in enumerate(choices if body.get("top_logprobs") else ()):
        top = [{"logprob": -1.0 - number}] * body["top_logprobs"]
        choice["logprobs"] = {"content": [{"top_logprobs": top}]}
    choices.append({"delta": {}, "finish_reason": finish if words == WORDS else "length"})
    written = min(hidden, most) + len(words) + 1
    usage = {"prompt_tokens": PROMPT, "completion_tokens": written if counts_hidden else len(words)}
    usage["completion_tokens_details"] = {"reasoning_tokens": hidden * counts_hidden}
    return 200, stream_of(choices, usage=usage | {"total_tokens": PROMPT + written})


def openai_plain(body):
    if "reasoning_effort" in body:
        return refusal("Unrecognized request argument supplied: reasoning_effort")
    return reply(body)


def openai_reasoning(*efforts):
    def answer(body):
        effort = body.get("reasoning_effort", "medium")
        if "max_tokens" in body:
            return refusal("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
        if effort not in (*efforts, "medium"):
            return refusal(f"Unsupported value: 'reasoning_effort' does not support '{effort}'")
        if effort != "none" and body.get("temperature", 1) != 1:
            return refusal("Unsupported value: 'temperature' does not support that with this model")
        if effort != "none" and (other := {"top_p", "logprobs"} & {*body}):
            return refusal(f"Unsupported parameter: '{min(other)}' is not supported")
        return reply(body, REASONING * (effort != "none"))

    return answer


def claude(takes_temperature):
    def answer(body):
        if {"temperature", "top_p"} <= {*body}:
            return refusal("`temperature` and `top_p` cannot both be specified for this model.")
        if "temperature" in body and not takes_temperature:
            return refusal("`temperature` is deprecated for this model.")
        return reply(body | {"top_logprobs": 0})

    return answer


def gemini(always_thinks):
    def answer(body):
        effort, message = body.get("reasoning_effort"), None
        if unknown := {"seed", "logprobs"} & {*body}:
            message = f'Invalid JSON payload received. Unknown name "{min(unknown)}"'
        elif always_thinks and effort == "none":
            message = "Budget 0 is invalid. This model only works in thinking mode."
        if message:
            return 400, json.dumps([{"error": {"code": 400, "message": message}}]).encode()
        return reply(body, REASONING * (effort != "none"), counts_hidden=False)

    return answer


def listing(owner):
    return 200, json.dumps({"data": [{"id": name, "owned_by": owner} for name in "ab"]}).encode()


HOSTS = {
    "OpenAI": (listing("system"), openai_plain),
    "OpenAI, which can reason": (listing("system"), openai_reasoning("none", "low")),
    "OpenAI, which always reasons": (listing("system"), openai_reasoning("low")),
    "OpenAI through a proxy": (listing("someone"), openai_reasoning("low")),
    "Claude": ((401, b"{}"), claude(True)),
    "Claude without a temperature": (listing(None), claude(False)),
    "Gemini": (listing("google"), gemini(False)),
    "Gemini, which always thinks": (listing("google"), gemini(True)),
    "Together": ((200, b'[{"id": "a"}, {"id": "b"}]'), lambda body: reply(body, finish="eos")),
}


@contextmanager
def hosted(name="OpenAI", trouble=lambda: None):
    """Yields the settings for it, and the bodies that it is sent."""
    (models, answer), bodies = HOSTS[name], []

    def route(path, body):
        if path.endswith("/models"):
            return models
        bodies.append(json.loads(body))
        return trouble() or answer(json.loads(body))

    with serving(route) as url:
        yield {"backend": "chat", "urls": url}, bodies


@pytest.mark.parametrize("host", HOSTS)
def test_default_requests_work_and_a_refusal_is_met_once(host, capsys, tmp_path):
    notice_once.cache_clear()
    with hosted(host) as (settings, bodies):
        solver = Solver("a", **settings)
        assert solver.solve("q").answer == "19"
        is_greedy = bodies[-1].get("temperature") == 0
        assert is_greedy != ("takes no temperature" in capsys.readouterr().err)
        bodies.clear()
        result = solver.variant(method="sample", n=8, temperature=0.7).solve("q")
        assert [one.answer for one in result.candidates] == ["19"] * 8 and len(bodies) == 8
        judging = PairSettings(route="prompting", judge="a", judge_url=settings["urls"])
        assert judge_pairs([("one", "other")], judging, tmp_path) == [1]


def test_a_wrong_value_or_a_field_of_the_users_is_not_dropped():
    with hosted("Claude") as (settings, _), pytest.raises(OSError, match="cannot both"):
        Solver("a", method="sample", top_p=0.9, **settings).solve("q")
    with hosted("Gemini") as (settings, _), pytest.raises(OSError, match='Unknown name "seed"'):
        Solver("a", request_fields={"seed": 1}, **settings).solve("q")


def test_fields_are_added_and_removed_from_the_command_line(cli):
    with hosted() as (settings, bodies):
        own = settings | {"request_fields": json.dumps({"service_tier": "flex", "seed": None})}
        cli("solve", "q", "--policy", "a", *(f"--set={key}={own[key]}" for key in own))
    assert all(body["service_tier"] == "flex" and "seed" not in body for body in bodies) and bodies


def test_confidence_comes_from_a_chat_routes_log_probabilities(tmp_path):
    with hosted() as (settings, _):
        for _ in range(2):  # the second finds a store of draws, which has no scores
            solver = Solver("a", "confidence", method="sample", keep_draws=tmp_path, **settings)
            mean = (1 + len(WORDS)) / 2
            assert solver.solve("q").score == pytest.approx(mean / (mean + EVEN))
        assert not solver.engine.runners
        with pytest.raises(InputError, match="set served_as"):
            solver.score("q", ["Another text."])


@pytest.mark.parametrize("host", ["Claude", "Gemini", "OpenAI, which always reasons"])
def test_confidence_is_refused_where_there_are_none(host):
    with hosted(host) as (settings, _), pytest.raises(InputError, match="20 likeliest tokens"):
        Solver("a", "confidence", method="sample", **settings).load()


def test_a_paid_run_states_its_tokens_stops_at_its_cap_and_resumes(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    (tmp_path / "in.csv").write_text("question\n" + "\n".join(f"q{n}" for n in range(10)))
    command = ["solve", "--input", "in.csv", "--output", "out.jsonl", "--policy", "a"]
    with hosted("Together") as (settings, bodies):
        own = settings | {"api_key_variable": "KEY", "n": 4, "max_tokens": 16, "token_cap": 800}
        command += ["--method", "sample", *(f"--set={key}={own[key]}" for key in own)]
        told = cli(*command, "--set=batch=1", status=1).err
        assert "at most 640 tokens" in told and "could pass token_cap=800" in told
        assert 700 < len(bodies) * (PROMPT + len(WORDS) + 1) <= 800
        allowance_for.cache_clear()  # as in a new process
        assert "6 of 10 problems are already done" in cli(*command).err


def test_a_capped_step_search_gets_further_with_each_run(cli, tmp_path):
    (tmp_path / "in.csv").write_text("question\n" + "\n".join(f"q{n}" for n in range(6)))
    command = ["solve", "--input", "in.csv", "--output", "out.jsonl", "--policy", "m:1b"]
    with endpoint("vllm") as (settings, _):
        own = settings | {"beam": 1, "width": 1, "step_tokens": 30, "token_cap": 400}
        command += ["--verifier", "function:test_hosted:evenly"]
        command += [f"--set={key}={own[key]}" for key in own]
        for status in (1, 1, 0):  # the first finishes no problem
            allowance_for.cache_clear()
            cli(*command, status=status)


def evenly(question, solution):
    return 0.5


def test_solvers_of_one_process_share_a_cap():
    with hosted("Together") as (settings, _), pytest.raises(OSError, match="token_cap"):
        for _ in range(4):
            Solver("a", max_tokens=16, token_cap=100, **settings).solve("q")


def test_a_filtered_reply_is_not_taken_for_hidden_reasoning():
    filtered = [(200, stream_of([{"delta": {}, "finish_reason": "content_filter"}]))]
    with hosted("Together", lambda: filtered and filtered.pop()) as (settings, bodies):
        assert [one.answer for one in map(Solver("a", **settings).solve, "qr")] == [None, "19"]
    assert [body["max_tokens"] for body in bodies] == [512, 512]


def test_a_long_reply_of_short_lines_keeps_its_end_after_hidden_reasoning():
    text = ("a long line " * 20 + "\n" + "}\n" * 9) * 9 + "The answer is 19."
    whole = [{"delta": {"content": text}, "finish_reason": "stop"}]
    answer = 200, stream_of(whole, usage={"completion_tokens": 1000})
    with hosted("Together", lambda: answer) as (settings, _):
        assert Solver("a", **settings).solve("q").solution == text


def test_refusals_for_the_rate_are_no_failures_but_a_spent_account_is():
    troubles = [(429, b"{}", ("retry-after-ms", "5"))] * 8
    with hosted("Together", lambda: troubles and troubles.pop()) as (settings, _):
        assert Solver("a", retries=0, **settings).solve("q").answer == "19" and not troubles
    spent = 429, refusal("No credit", code="insufficient_quota")[1]
    with hosted("Together", lambda: spent) as (settings, bodies):
        with pytest.raises(OSError, match="No credit"):
            Solver("a", **settings).solve("q")
        assert len(bodies) == 1


def paced(monkeypatch, accepts, asked):
    """On a made-up clock: the seconds and the refusals until all is done, or it gives up."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds + 1e-3)
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(pacing.random, "uniform", max)
    pacer, done, refusals = pacing.Pacer(), 0, 0
    while done < DRAWS:
        clock.now += 1e-5
        if accepts(start := pacer.wait(bool)):
            pacer.accepted()
            done += 1
        elif pacer.refused(start, asked):
            refusals += 1
        else:
            break
    return clock.now, refusals


@pytest.mark.parametrize("asked", [None, 1])
@pytest.mark.parametrize("limit", LIMITS)
def test_the_pace_stays_near_the_limit_and_seldom_passes_it(monkeypatch, limit, asked):
    seconds, refusals = paced(monkeypatch, LIMITS[limit](), asked)
    assert DRAWS / RATE - 1 <= seconds < 1.3 * (DRAWS / RATE - 1) and refusals < DRAWS / 3


def test_refusals_at_random_delay_only_their_own_requests(monkeypatch):
    rng = random.Random(0)
    seconds, refusals = paced(monkeypatch, lambda _: rng.random() > 0.05, None)
    assert refusals > 5 and seconds == pytest.approx(pacing.FIRST_PAUSE * refusals, abs=0.1)


def test_a_limit_by_the_minute_is_waited_out_and_endless_refusals_are_not(monkeypatch):
    minutes = []

    def accepts(now):
        minutes.append(now // 60)
        return minutes.count(now // 60) <= 100

    assert 120 < paced(monkeypatch, accepts, None)[0] < 150
    assert paced(monkeypatch, lambda _: False, None)[0] == pytest.approx(pacing.PATIENCE, abs=10)
