"""A text-to-SQL task over a made-up shop, graded by running the queries."""

import functools
import random
import sqlite3
from collections import Counter
from typing import NamedTuple

SCHEMA = """\
CREATE TABLE customers (id INTEGER, name TEXT, city TEXT, age INTEGER, points INTEGER);
CREATE TABLE products (id INTEGER, name TEXT, category TEXT, price INTEGER, stock INTEGER);
CREATE TABLE orders (id INTEGER, customer_id INTEGER, product_id INTEGER, quantity INTEGER, \
year INTEGER, status TEXT);"""
CONTEXT = f"Answer each question with one SQLite query on these tables.\n{SCHEMA}\n"
CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Quito", "Dakar")
CATEGORIES = ("toys", "tools", "books", "games", "plants")
STATUSES = ("paid", "shipped", "returned", "cancelled")
MOST_STEPS = 1000  # thousands of SQLite's instructions, after which a query is given up


class Table(NamedTuple):
    name: str
    numbers: dict[str, range]
    label: str
    labels: tuple[str, ...]
    phrase: str  # of a row with that label
    shown: str


CUSTOMERS = Table(
    "customers", {"age": range(18, 80), "points": range(900)}, "city", CITIES, "from {}", "name"
)
PRODUCTS = Table(
    "products",
    {"price": range(2, 300), "stock": range(90)},
    "category",
    CATEGORIES,
    "in the {} category",
    "name",
)
ORDERS = Table(
    "orders",
    {"quantity": range(1, 30), "year": range(2010, 2026)},
    "status",
    STATUSES,
    "that were {}",
    "id",
)
COMPARISONS = {"above": ">", "below": "<", "of at least": ">=", "of at most": "<="}
AGGREGATES = {"average": "AVG", "total": "SUM", "highest": "MAX", "lowest": "MIN"}


@functools.cache
def _rows() -> str:
    rng, database = random.Random(0), sqlite3.connect(":memory:")
    database.executescript(SCHEMA)
    for table, count in ((CUSTOMERS, 300), (PRODUCTS, 300), (ORDERS, 900)):
        for number in range(count):
            row: dict[str, object] = {c: rng.choice(span) for c, span in table.numbers.items()}
            row |= {"id": number, table.label: rng.choice(table.labels)}
            if table is ORDERS:
                row |= {"customer_id": rng.randrange(300), "product_id": rng.randrange(300)}
            else:
                row["name"] = f"{table.name[0]}{rng.randrange(10**6)}"
            places = ", ".join("?" * len(row))
            database.execute(
                f"INSERT INTO {table.name} ({', '.join(row)}) VALUES ({places})", [*row.values()]
            )
    return "\n".join(database.iterdump())


@functools.cache
def _database() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.executescript(_rows())
    reading = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    database.set_authorizer(lambda action, *_: 0 if action in reading else sqlite3.SQLITE_DENY)
    return database


def result(query: str) -> Counter[tuple[object, ...]] | None:
    steps = iter(range(MOST_STEPS))
    _database().set_progress_handler(lambda: next(steps, None) is None, 1000)
    try:
        return Counter(_database().execute(query))
    except (sqlite3.Error, ValueError):
        return None


def same_rows(gold: str, answer: str) -> float:
    """The grader."""
    return float(result(answer) == result(gold))


def _condition(rng: random.Random, table: Table, prefix: str = "") -> tuple[str, str]:
    """One or two, in words and in SQL."""
    label, column = rng.choice(table.labels), rng.choice([*table.numbers])
    words, span = rng.choice([*COMPARISONS]), table.numbers[column]
    value = rng.choice(span[len(span) // 4 : -len(span) // 4])
    both = [
        (table.phrase.format(label), f"{prefix}{table.label} = '{label}'"),
        (f"with {column} {words} {value}", f"{prefix}{column} {COMPARISONS[words]} {value}"),
    ]
    chosen = rng.choice([both[:1], both[1:], both])
    return " ".join(said for said, _ in chosen), " AND ".join(sql for _, sql in chosen)


def problem(rng: random.Random) -> tuple[str, str]:
    """A question, and its query."""
    table = rng.choice([CUSTOMERS, PRODUCTS, ORDERS])
    name, label, shown = table.name, table.label, table.shown
    which, where = _condition(rng, table)
    column, how, few = rng.choice([*table.numbers]), rng.choice([*AGGREGATES]), rng.randint(2, 9)
    figure, rows = f"{AGGREGATES[how]}({column})", f"FROM {name} WHERE {where}"
    other = rng.choice([CUSTOMERS, PRODUCTS])
    which_other, where_other = _condition(rng, other, f"{other.name}.")
    join = f"FROM orders JOIN {other.name} ON orders.{other.name[:-1]}_id = {other.name}.id"
    which_order, where_order = _condition(rng, ORDERS, "orders.")
    by = "placed by" if other is CUSTOMERS else "for"
    return rng.choice(
        [
            (f"List the {shown} of all {name} {which}.", f"SELECT {shown} {rows};"),
            (f"How many {name} {which} are there?", f"SELECT COUNT(*) {rows};"),
            (f"What is the {how} {column} of {name} {which}?", f"SELECT {figure} {rows};"),
            (
                f"Give the {few} highest values of {column} among {name} {which}.",
                f"SELECT {column} {rows} ORDER BY {column} DESC LIMIT {few};",
            ),
            (
                f"Show each {label} and its {how} {column}, counting only {name} {which}.",
                f"SELECT {label}, {figure} {rows} GROUP BY {label};",
            ),
            (
                f"List the {shown} of {name} {which} whose {column} is above the average of all "
                f"{name}.",
                f"SELECT {shown} {rows} AND {column} > (SELECT AVG({column}) FROM {name});",
            ),
            (
                f"What is the {how} quantity of orders {by} {other.name} {which_other}?",
                f"SELECT {AGGREGATES[how]}(orders.quantity) {join} WHERE {where_other};",
            ),
            (
                f"List once each name of {other.name} that have orders {which_order}.",
                f"SELECT DISTINCT {other.name}.name {join} WHERE {where_order};",
            ),
        ]
    )
