"""Replies that programs read: JSON that fits a schema, and tool calls."""

import itertools
import json
import shutil

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field
from served import served
from tiny import QUESTIONS

from branchwise import Backend, Solver
from branchwise.models.loading import load_tokenizer
from branchwise.plugins import name_of
from branchwise.solver.judging import Judge

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"enum": ["yes", "no"]},
        "n": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["a", "n"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},  # the tiny model would write only newlines
}
SHAPE = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}
ASKED = {"model": "branchwise", "messages": [{"role": "user", "content": "q"}]}


@pytest.mark.parametrize("method", ["greedy", "sample", "beam", "mcts"])
def test_a_random_model_writes_only_what_fits(models, method, tmp_path):
    settings = {
        "method": method,
        "n": 3,
        "max_tokens": 40,
        "step_tokens": 5,
        "keep_draws": tmp_path,
    }
    Solver(*models(), **settings).solve_many(QUESTIONS[:4])  # whose draws must not be replayed
    settings |= {"json_schema": SCHEMA, "task": {"grader": "json"}}
    results = Solver(*models(), **settings).solve_many(QUESTIONS[:4])
    for result in results:
        jsonschema.validate(json.loads(result.solution), SCHEMA)
    plain = Solver(*models(), **settings | {"cache": False, "keep_draws": ""}).solve(QUESTIONS[0])
    assert plain.solution == results[0].solution


def test_the_server_gives_a_reply_that_fits_or_an_error(models):
    class Order(BaseModel, json_schema_extra={"x-guidance": SCHEMA["x-guidance"]}):
        n: int = Field(ge=1, le=3)

    with served(Solver(models()[0], method="sample", n=3, max_tokens=40)) as (client, _):
        chat = client.chat.completions
        text = (
            chat.create(**ASKED, response_format=SHAPE, seed=1, stop="n").choices[0].message.content
        )
        jsonschema.validate(json.loads(text), SCHEMA)
        chunks = chat.create(**ASKED, response_format=SHAPE, seed=1, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
        assert chat.parse(**ASKED, response_format=Order).choices[0].message.parsed.n <= 3
        assert client.responses.parse(
            model="branchwise", input="q", text_format=Order
        ).output_parsed.n

        with pytest.raises(openai.UnprocessableEntityError, match="more tokens"):
            chat.create(**ASKED, response_format=SHAPE, max_tokens=3)
        with pytest.raises(openai.APIError, match="fits the schema"):
            assert not any(
                chunk.choices[0].delta.content
                for chunk in chat.create(**ASKED, response_format=SHAPE, max_tokens=3, stream=True)
            )
        unusable = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/none"}}}
        with pytest.raises(openai.BadRequestError, match="cannot be used"):
            chat.create(**ASKED, response_format=unusable)
        with pytest.raises(openai.BadRequestError, match="template has none"):
            chat.create(**ASKED, tools=TOOLS)


def test_another_back_ends_unfitting_replies_have_no_vote():
    replies = itertools.cycle(
        ['{"a": "maybe", "n": 1}', '{"a": "maybe", "n": 1}', '{"a":"no","n":2}']
    )

    class Canned(Backend):
        def reply(self, request):
            return next(replies)

    with served(Solver("any", backend=name_of(Canned), method="sample", n=3)) as (client, _):
        reply = client.chat.completions.create(**ASKED, response_format=SHAPE)
    assert reply.choices[0].message.content == '{"a":"no","n":2}'


TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "ask")]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for turn in messages %}"
    "{{ turn.role }}: {{ turn.content }}{% for call in turn.tool_calls or [] %}"
    "{{ call.function.arguments.a }}{% endfor %}<end>{% endfor %}assistant:"
)
WRITTEN = [
    '<tool_call>{"name": "ask", "arguments": {}}</tool_call>',
    '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>',
    '[{"name": "add", "parameters": {"b": 2.0, "a": 1}}]',
    *['{"name": "rm", "arguments": {}}'] * 3,
    "It is 3.",
]


def test_tool_calls_vote_by_name_and_arguments(models, tmp_path, monkeypatch):
    tokenizer = load_tokenizer(policy := shutil.copytree(models()[0], tmp_path / "policy"))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(policy)
    prompts = []

    def text(judge, node):
        prompts.append(node.path()[0].step.tokens)
        return WRITTEN[node.index - 1]

    monkeypatch.setattr(Judge, "text", text)
    solver = Solver(policy, method="sample", n=len(WRITTEN), max_tokens=1, finish_at_limit=True)
    with served(solver) as (client, _):
        chat = client.chat.completions
        (choice,) = chat.create(**ASKED, tools=TOOLS).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "add")
        assert json.loads(call.function.arguments) == {"a": 1, "b": 2}
        with chat.stream(**ASKED, tools=TOOLS) as stream:
            (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
        assert streamed.function.arguments == call.function.arguments
        (forced,) = chat.create(**ASKED, tools=TOOLS, tool_choice=TOOLS[1]).choices
        assert forced.message.tool_calls[0].function.name == "ask"

        result = {"role": "tool", "tool_call_id": call.id, "content": "3<end>"}
        turns = [*ASKED["messages"], choice.message, result]
        last = chat.create(model="branchwise", messages=turns, tools=TOOLS, tool_choice="none")
    assert (last.choices[0].message.content, last.choices[0].finish_reason) == ("It is 3.", "stop")
    assert (
        tokenizer.decode(prompts[-1])
        == "add ask user: q<end>assistant: 1<end>tool: 3<end><end>assistant:"
    )
    assert prompts[-1].count(tokenizer.eos_token_id) == 3
