"""Learning from corrections, on a task that turns an order's text into JSON.

python benchmarks/extraction.py FOLDER

A model is trained on a few problems and served. Its wrong replies to new questions are corrected
through the server's log, and it is trained again. Both bundles are then asked held-out questions.
"""

import argparse
import json
import random
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import jsonschema
from openai import APIConnectionError, OpenAI

from branchwise.files import Row, write_jsonl
from branchwise.reports.statistics import paired_interval

MODEL, PORT = "HuggingFaceTB/SmolLM2-360M-Instruct", 8137
FIRST, CORRECTIONS, HELD_OUT = 160, 100, 200  # problems
FIELDS: Row = {
    "customer": {"type": "string", "maxLength": 30},
    "item": {"type": "string", "maxLength": 30},
    "quantity": {"type": "integer", "minimum": 1, "maximum": 999},
    "day": {"enum": ["mon", "tue", "wed", "thu", "fri"]},
    "urgent": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": [*FIELDS],
    "additionalProperties": False,
}
NAMES = ["Ada", "Bo", "Chen", "Dara", "Emil", "Fay", "Gus", "Hana", "Ivo", "Kai", "Lena", "Omar"]
ITEMS = ["lamp", "mug", "chair", "towel", "kettle", "pencil", "rug", "vase", "clock", "plate"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
WORDED = {"a dozen": 12, "half a dozen": 6, "two dozen": 24, "a pair of": 2, "a score of": 20}


def order(rng: random.Random, as_used: bool) -> Row:
    """The first file is tidy. Real users also correct themselves, and order for others."""
    name, other = rng.sample(NAMES, 2)
    item, day, count = rng.choice(ITEMS), rng.randrange(1, 5), rng.randint(2, 60)
    who = rng.choice([f"This is {name}.", f"Hello, {name} here.", f"An order from {name}."])
    amount, when, urgent = str(count), f"on {DAYS[day]}", rng.random() < 0.5
    haste = rng.choice(["It is urgent.", "Please hurry."] if urgent else ["There is no rush.", ""])
    if as_used and rng.random() < 0.4:
        who = rng.choice([f"This is {other}, ordering for {name}.", f"{other} here, for {name}."])
    if as_used and rng.random() < 0.4:
        amount, count = rng.choice([*WORDED.items()])
    if as_used and rng.random() < 0.4:
        wrong = DAYS[rng.choice([one for one in range(5) if one != day])]
        when = rng.choice([f"on {wrong}, no, {DAYS[day]}", f"the day after {DAYS[day - 1]}"])
    if as_used and rng.random() < 0.4:
        haste = rng.choice(
            ["It cannot wait.", "Top priority."] if urgent else ["It is not urgent."]
        )
    wish = rng.choice(["Send", "We need", "Please deliver", "I would like"])
    values = name, item, count, FIELDS["day"]["enum"][day], urgent
    text = f"{who} {wish} {amount} {item}s {when}. {haste}".strip()
    return {"question": text, "answer": dict(zip(FIELDS, values, strict=True))}


def orders(as_used: bool) -> Iterator[Row]:
    rng, seen = random.Random(as_used), set()
    while True:
        if (row := order(rng, as_used))["question"] not in seen:
            seen.add(row["question"])
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    tidy, used, workspace = orders(False), orders(True), folder / "orders"
    client = OpenAI(base_url=f"http://127.0.0.1:{PORT}/v1", api_key="-", max_retries=0)
    fitting: list[bool] = []

    def shell(command: str) -> None:
        subprocess.run(command.split(), cwd=workspace, check=True)

    def ask(rows: list[Row]) -> list[tuple[Any, bool]]:
        shape: Any = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}

        def one(row: Row) -> tuple[Any, bool]:
            turns: Any = [{"role": "user", "content": row["question"]}]
            reply = client.chat.completions.create(
                model="branchwise", messages=turns, response_format=shape, seed=0
            )
            value = json.loads(reply.choices[0].message.content or "")
            fitting.append(jsonschema.Draft202012Validator(SCHEMA).is_valid(value))
            return reply, value == row["answer"]

        with ThreadPoolExecutor(32) as threads:
            return [*threads.map(one, rows)]

    def serving() -> str | None:
        with suppress(APIConnectionError):
            return str(ask([next(tidy)])[0][0].search["bundle"])
        return None

    write_jsonl(folder / "orders.jsonl", [next(tidy) for _ in range(FIRST)])
    options = ["--model", MODEL, "--data", folder / "orders.jsonl", "--hours", "0.25"]
    subprocess.run(["branchwise", "init", workspace, *options], check=True)
    shell("dvc repro")
    shell("branchwise promote")
    command = f"branchwise serve --bundle bundles --log log --port {PORT}"
    with subprocess.Popen(command.split(), cwd=workspace) as server:
        try:
            while not (first := serving()):
                time.sleep(1)
            held_out = [next(used) for _ in range(HELD_OUT)]
            before, corrected = [right for _, right in ask(held_out)], 0
            while corrected < CORRECTIONS:
                rows = [next(used) for _ in range(32)]
                for row, (reply, right) in zip(rows, ask(rows), strict=True):
                    if not right and (corrected := corrected + 1) <= CORRECTIONS:
                        body = {"id": reply.id, "answer": row["answer"]}
                        client.post("/feedback", body=body, cast_to=object)
            shell("branchwise learn log")
            shell("dvc repro")
            shell("branchwise promote")
            while serving() == first:
                time.sleep(1)
            after = [right for _, right in ask(held_out)]
        finally:
            server.terminate()
    figures = {"first": sum(before) / HELD_OUT, "retrained": sum(after) / HELD_OUT}
    counts = {"replies": len(fitting), "fitting": sum(fitting)}
    print(json.dumps(figures | {"gain": paired_interval(after, before)} | counts))


if __name__ == "__main__":
    main()
