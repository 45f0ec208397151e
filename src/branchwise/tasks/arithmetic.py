"""Expressions of whole numbers and + - * /, parsed and computed without running any text."""

import ast
import operator
import re
from collections.abc import Iterator
from fractions import Fraction

MAX_EXPRESSION_CHARS = 200

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_RESPELLINGS = [
    (r"\\left|\\right|\\[()\[\],;!]|[$`]|^\s*\*\*|\*\*[\s.]*$", ""),
    (r"\\times|\\cdot|[×·]|(?<=[\d) ])x(?=[\d( ])", "*"),
    (r"\\div|÷", "/"),
    (r"[−–]", "-"),
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"((\1)/(\2))"),
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"((\1)/(\2))"),  # again, for one inside another
    (r"\[", "("),
    (r"\]", ")"),
]


def find(text: str) -> str | None:
    """The expression that `text` opens with, in ASCII. It may yet be malformed."""
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    found = re.match(r"[-(\d](?:[-+*/()^!\d ]|\.\d)*", text.strip())
    return found[0].strip() if found else None


def parse(text: str) -> ast.expr | None:
    """The syntax tree, or None if the text holds anything but numbers and the four operators."""
    if len(text) > MAX_EXPRESSION_CHARS or not re.fullmatch(r"[-+*/()0-9 ]+", text):
        return None
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, MemoryError):
        return None
    allowed = (ast.BinOp, ast.Constant, *_OPERATORS)
    return tree if all(isinstance(node, allowed) for node in ast.walk(tree)) else None


def leaves(tree: ast.expr) -> list[int]:
    constants = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    return [constant for constant in constants if isinstance(constant, int)]


def evaluate(tree: ast.expr) -> Fraction | None:
    """The exact value; None after a division by zero."""
    if not isinstance(tree, ast.BinOp):
        return Fraction(leaves(tree)[0])
    left, right = evaluate(tree.left), evaluate(tree.right)
    if left is None or right is None or (isinstance(tree.op, ast.Div) and right == 0):
        return None
    return Fraction(_OPERATORS[type(tree.op)](left, right))


def canonical(tree: ast.expr) -> str:
    """One spelling for all orders and bracketings of the same sums and products."""
    if not isinstance(tree, ast.BinOp):
        return str(leaves(tree)[0])
    additive = isinstance(tree.op, ast.Add | ast.Sub)
    chain, signs = ((ast.Add, ast.Sub), "+-") if additive else ((ast.Mult, ast.Div), "*/")

    def terms(node: ast.expr, inverted: bool) -> Iterator[str]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, chain):
            yield from terms(node.left, inverted)
            yield from terms(node.right, inverted != isinstance(node.op, chain[1]))
        else:
            yield signs[inverted] + canonical(node)

    return f"({''.join(sorted(terms(tree, False)))})"
