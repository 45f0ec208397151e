"""The server's log, the feedback on it, and the metrics that show drift."""

import resource

import openai
import pytest
from commands import get
from served import served

from branchwise import Solver
from branchwise.files import read_jsonl
from branchwise.server.log import Log, new_id


def judge(client, id, **body):
    return client.post("/feedback", body={"id": id} | body, cast_to=object)


def test_requests_are_logged_and_judged_even_after_a_restart(taught, tmp_path):
    solver, folder = Solver(taught[0], calibration=(0, 1, 0)), tmp_path / "log"
    forged = f'{{"id": "{(unknown := new_id("cmpl-"))}", "choice": 0, "question": "x"}}'
    with served(solver, Log(folder)) as (client, _):
        first = client.completions.create(model="branchwise", prompt=["What is 1 plus 18?", forged])
        chunks = [
            *client.completions.create(model="branchwise", prompt="What is 2 plus 11?", stream=True)
        ]
        response = client.responses.create(model="branchwise", input="What is 3 plus 12?")
    with served(solver, Log(folder)) as (client, _):
        assert judge(client, first.id, correct=True)["correct"] is True
        assert judge(client, chunks[0].id, answer=13)["correct"] is False
        assert judge(client, response.id, answer="19.0")["correct"] is True
        for id, choice in ((unknown, 0), ("../feedback", 0), (first.id, 2)):
            with pytest.raises(openai.NotFoundError, match="no such reply"):
                judge(client, id, choice=choice, correct=True)
        for body in ({}, {"answer": "no number"}, {"answer": "1" * 3000}, {"correct": "yes"}):
            with pytest.raises(openai.BadRequestError):
                judge(client, first.id, **body)
        client.completions.create(model="branchwise", prompt="What is 1 plus 18?")
        metrics = get(f"{client.base_url}".replace("v1/", "metrics"))
    rows = read_jsonl(folder / "feedback.jsonl")
    assert [(row["answer"], row["gold"]) for row in rows] == [
        ("19", None),
        ("19", "13"),
        ("19", "19.0"),
    ]
    assert (
        rows[1]["question"] == "What is 2 plus 11?" and rows[1]["solution"] == "The answer is 19."
    )
    assert all(not file.stat().st_mode & 0o077 for file in [folder, *folder.glob("*.jsonl")])
    assert 'feedback_total{bundle="",verdict="right"} 2.0' in metrics
    assert 'confidence_bucket{bundle="",le="0.6"} 0.0' in metrics
    assert 'confidence_bucket{bundle="",le="0.7"} 1.0' in metrics


def test_nothing_is_logged_unless_asked(taught, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        served(Solver(taught[0])) as (client, _),
        pytest.raises(openai.NotFoundError, match="--log"),
    ):
        judge(client, client.completions.create(model="branchwise", prompt="q").id, correct=True)
    assert not any(tmp_path.iterdir())


def test_a_full_disk_costs_no_answer_and_leaves_whole_lines(taught, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with served(Solver(taught[0]), Log(tmp_path)) as (client, service):
        first = client.completions.create(model="branchwise", prompt="q")
        (samples,) = tmp_path.glob("samples-*")
        resource.setrlimit(resource.RLIMIT_FSIZE, (samples.stat().st_size + 9, limits[1]))
        try:
            with pytest.MonkeyPatch.context() as patched:  # as pytest keeps notices in a file
                patched.setattr("branchwise.server.service.notice_once", lambda _: None)
                second = client.completions.create(model="branchwise", prompt="q")
            with pytest.raises(openai.InternalServerError, match="could not be stored"):
                judge(client, first.id, correct=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        judge(client, first.id, correct=True)
    assert second.choices[0].text == first.choices[0].text
    assert len(read_jsonl(samples)) == len(read_jsonl(tmp_path / "feedback.jsonl")) == 1
    assert service.metrics.registry.get_sample_value("branchwise_faults_total", {"of": "log"}) == 1
