"""JSON answers, and JSON Schemas."""

import json

import pytest

from branchwise import InputError, Problem
from branchwise.files import write_jsonl
from branchwise.json_schemas import fits, grammar_of
from branchwise.tasks.reading import read_problems
from branchwise.tasks.registry import TaskSettings, likeliest_grader, load_task

TASK = load_task(TaskSettings(grader="json"))
GOLD = '{"name": "Zoë", "age": 30, "vip": true, "tags": ["a"]}'


@pytest.mark.parametrize(
    ("reply", "marks"),
    [
        ('{"tags":["a"],"vip":true,"age":3e1,"name":"Zo\\u00eb"}', 1),
        (f"Here it is [1]:\n```json\n{GOLD}\n```\nSee [2].", 1),
        (f'<think>{{"name": "Al"}}</think>First {{"a": 1}}, but the answer is {GOLD}.', 1),
        (GOLD.replace("true", "1"), 0.75),
        (GOLD.replace("30", '"30"'), 0.75),
        (GOLD.replace('["a"]', '["a", "b"]'), 0.8),
        (GOLD.replace(', "age": 30', ""), 0.75),
        (f'{{"outer": {GOLD}, "cut', 0),
        (GOLD.replace("30", "NaN"), 0),
        ("[" * 100_000, 0),
        ("no JSON", 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_fields_earn_marks(reply, marks):
    assert TASK.grade([Problem("q", GOLD)], [reply])[0].reward == marks


def test_equal_values_vote_together():
    key = TASK.equivalent.key
    assert key('{"a": 1, "b": {}}') == key('{"b":{},"a":1.0}') != key('{"a": 1, "b": []}')
    assert TASK.answer_of('"\\ud800"').encode() == b'"\\ud800"'


def test_a_gold_may_be_an_object_or_its_text(tmp_path, cli, models):
    write_jsonl(file := tmp_path / "a.jsonl", [{"question": "q", "answer": json.loads(GOLD)}])
    assert [problem.gold for _, problem in read_problems(file, TASK)] == [GOLD]
    cli("init", "w", "--model", models()[0], "--data", file)
    assert "grader: json" in (tmp_path / "w/params.yaml").read_text()
    assert (likeliest_grader([GOLD, "{}"]), likeliest_grader(["[1, 2]"])) == ("json", "math")
    assert TASK.grader.unreadable(Problem("q", "{'a': 1}"))


def test_a_schema_is_kept_to_or_refused():
    schema = json.dumps({"type": "object", "properties": {"n": {"type": "integer", "maximum": 9}}})
    assert fits(schema, ' {"n": 9}\n') and not any(
        fits(schema, t) for t in ('{"n": 10}', '{"n', "")
    )
    lenient = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    for unusable in (lenient, {"$ref": "http://127.0.0.1:1/a"}, {"type": "thing"}, [1]):
        with pytest.raises(InputError, match="cannot be used"):
            grammar_of(json.dumps(unusable))
