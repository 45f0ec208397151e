"""Great Expectations suites for the pipeline's tables. A failure names the rows at fault."""

import itertools
import logging
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.progress import notice
from branchwise.tasks.patterns import identity
from branchwise.tasks.splits import Located

ROWS_NAMED = 5
ROWS_AT_ONCE = 2048


class Rule(NamedTuple):
    fault: str  # what is wrong with the data when the expectation fails
    expectation: str  # a class of great_expectations.expectations
    arguments: dict[str, Any]
    fatal: bool = True


class Suite(NamedTuple):
    name: str
    rows: Iterable[Row]  # each has a `place` for messages, or else its `row` number
    rules: Sequence[Rule]


def _has_columns(*names: str) -> Rule:
    arguments = {"column_set": [*names], "exact_match": False}
    return Rule(f"needs the columns {', '.join(names)}", "ExpectTableColumnsToMatchSet", arguments)


def _present(column: str, fault: str, fatal: bool = True) -> Rule:
    return Rule(fault, "ExpectColumnValuesToNotBeNull", {"column": column}, fatal)


def _absent(column: str, fault: str, fatal: bool = True) -> Rule:
    return Rule(fault, "ExpectColumnValuesToBeNull", {"column": column}, fatal)


def _unique(column: str, fault: str, fatal: bool = True) -> Rule:
    return Rule(fault, "ExpectColumnValuesToBeUnique", {"column": column}, fatal)


def _between(column: str, low: float, high: float | None, fault: str) -> Rule:
    arguments = {"column": column, "min_value": low, "max_value": high}
    return Rule(fault, "ExpectColumnValuesToBeBetween", arguments)


def _balanced(fault: str, fatal: bool) -> Rule:
    bounds = {"min_value": 0, "max_value": 1, "strict_min": True, "strict_max": True}
    return Rule(fault, "ExpectColumnMeanToBeBetween", {"column": "label"} | bounds, fatal)


_NOT_EMPTY = Rule("has no rows", "ExpectTableRowCountToBeBetween", {"min_value": 1})
_ONLY_TRAINING = _absent("leak", "trains on a held-out problem")


def problem_suite(splits: Mapping[str, Located], checkable: bool = True) -> Suite:
    """Evaluation sets may overlap each other, but not what models are trained or tuned on."""
    rows = []
    first_seen: dict[str, tuple[str, str]] = {}
    for split in sorted(splits, key=lambda name: (name == "train", name == "validation")):
        for place, problem in splits[split]:
            key = identity(problem.question)
            other_split, other_place = first_seen.setdefault(key, (split, place))
            leaks = other_split != split and split in ("train", "validation")
            also = f" ({split}; also {other_place}, {other_split})"
            rows.append(
                {
                    "place": place + also if leaks else place,
                    "question": problem.question or None,
                    "gold": problem.gold,
                    "copy": f"{split}: {key}",
                    "leak": other_split if leaks else None,
                }
            )
    return Suite(
        "problems",
        rows,
        [
            _NOT_EMPTY,
            _has_columns("question", "gold"),
            _present("question", "the question is empty"),
            *([_present("gold", "no answer")] if checkable else []),
            _absent("leak", "a problem is in two splits"),
            # Public benchmarks have a few of these, and they only weigh a problem twice.
            _unique("copy", "a question is repeated", fatal=False),
        ],
    )


def practice_suite(practice: Located, held_out: set[str]) -> Suite:
    questions = dict.fromkeys(problem.question for _, problem in practice)
    rows = [
        _about(0, {"question": question}, held_out) | {"place": question[:80]}
        for question in questions
    ]
    return Suite("practice", rows, [_ONLY_TRAINING])


def rollout_suite(rollouts: Iterable[Row], held_out: set[str]) -> Suite:
    rows = (
        _about(number, row, held_out)
        | {"length": len(row["tokens"]), "copy": hash((row["question"], *row["tokens"]))}
        | {"past_last_step": len(row["tokens"]) - max(row["step_ends"], default=0)}
        for number, row in enumerate(rollouts, 1)
    )
    rules = [
        _NOT_EMPTY,
        _has_columns("id", "question", "split", "checkpoint", "solution", "finished"),
        _between("length", 1, None, "a rollout is empty"),
        _between("past_last_step", 0, 0, "the steps do not cover the tokens"),
        _unique("copy", "a rollout is repeated", fatal=False),
        _ONLY_TRAINING,
    ]
    return Suite("rollouts", rows, rules)


def label_suite(
    labels: Iterable[Row], held_out: set[str], must_differ: bool = False, added: bool = False
) -> Suite:
    """Labels that a round has `added` to earlier ones may be none, or all alike."""
    regardless = " (checks.alike_labels: warn goes on regardless)" if must_differ else ""
    rows = (
        _about(number, row, held_out)
        for number, row in enumerate(labels, 1)
        if row["split"] == "train"
    )
    if added:
        return Suite("labels", rows, [_ONLY_TRAINING])
    rules = [
        _NOT_EMPTY,
        _has_columns("question", "label"),
        _present("label", "no label"),
        _between("label", 0, 1, "a label is outside 0 to 1"),
        _balanced(
            "the rollouts are all right or all wrong, so a verifier has nothing to learn from; "
            "check the grader and the prompt, raise rollouts.samples, or use problems of which the "
            "model solves some but not all" + regardless,
            fatal=must_differ,
        ),
        _ONLY_TRAINING,
    ]
    return Suite("labels", rows, rules)


def pair_suite(pairs: Sequence[Row], held_out: set[str]) -> Suite:
    rows = [
        _about(number, row, held_out)
        | {
            "copy": repr(sorted([row["a"], row["b"]])),
            "shortest": min(len(row["a"]), len(row["b"])),
        }
        for number, row in enumerate(pairs, 1)
    ]
    rules = [
        _NOT_EMPTY,
        _has_columns("question", "a", "b", "label"),
        _between("shortest", 1, None, "a step is empty"),
        _between("label", 0, 1, "a label is outside 0 to 1"),
        _unique("copy", "a pair is repeated"),
        _balanced("the pairs are all labelled alike; adjust the thresholds or the judge", False),
        _ONLY_TRAINING,
    ]
    return Suite("pairs", rows, rules)


def _about(number: int, row: Row, held_out: set[str]) -> Row:
    """Of text, only that it is there. So a row takes little memory, however long it was."""
    leaks = row.get("split", "train") == "train" and identity(row["question"]) in held_out
    numbers = {k: v if isinstance(v, int | float | None) else True for k, v in row.items()}
    return numbers | {"row": number, "leak": "held out" if leaks else None}


def validate(suites: Sequence[Suite], data_docs: Path | None = None) -> None:
    """Raise InputError if a fatal expectation fails, once the Data Docs that show it are built."""
    logging.getLogger("great_expectations").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        import great_expectations as gx

        context = gx.get_context(mode="ephemeral")
        context.variables.progress_bars = {"globally": False}
        faults = [fault for suite in suites for fault in _faults(context, suite)]
        if data_docs:
            _build_data_docs(context, data_docs)
    for message in (message for message, fatal in faults if not fatal):
        notice(f"warning: {message}")
    if errors := [message for message, fatal in faults if fatal]:
        raise InputError("\n".join(errors))


def _faults(context: Any, suite: Suite) -> list[tuple[str, bool]]:
    import great_expectations as gx
    import pandas as pd

    rows = iter(suite.rows)
    parts = iter(lambda: [*itertools.islice(rows, ROWS_AT_ONCE)], [])
    frame = pd.concat([*map(pd.DataFrame, parts)] or [pd.DataFrame()], ignore_index=True)
    rules = suite.rules if len(frame) else [rule for rule in suite.rules if rule is _NOT_EMPTY]
    if not rules:
        return []
    expectations = [
        getattr(gx.expectations, rule.expectation)(**rule.arguments, meta={"rule": number})
        for number, rule in enumerate(rules)
    ]
    asset = context.data_sources.add_pandas(suite.name).add_dataframe_asset(suite.name)
    definition = gx.ValidationDefinition(
        name=suite.name,
        data=asset.add_batch_definition_whole_dataframe(suite.name),
        suite=context.suites.add(gx.ExpectationSuite(suite.name, expectations)),
    )
    outcome = context.validation_definitions.add(definition).run(
        batch_parameters={"dataframe": frame}
    )
    faults = []
    for result in (result for result in outcome.results if not result.success):
        rule = rules[result.expectation_config.meta["rule"]]
        indices = result.result.get("partial_unexpected_index_list", [])[:ROWS_NAMED]
        places = [
            frame["place"][index]
            if "place" in frame
            else f"{suite.name}, row {frame['row'][index]}"
            for index in indices
        ]
        if more := result.result.get("unexpected_count", 0) - len(places):
            places.append(f"and {more} more")
        faults.append((f"{rule.fault}: {'; '.join(places) or suite.name}", rule.fatal))
    return faults


def _build_data_docs(context: Any, folder: Path) -> None:
    store = {"class_name": "TupleFilesystemStoreBackend", "base_directory": str(folder.resolve())}
    site = {"class_name": "SiteBuilder", "store_backend": store, "show_how_to_buttons": False}
    context.add_data_docs_site(
        "checks", site | {"site_index_builder": {"class_name": "DefaultSiteIndexBuilder"}}
    )
    context.build_data_docs(site_names=["checks"])
