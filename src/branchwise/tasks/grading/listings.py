"""The Python program in a model's reply, without its prose, drafts and demonstrations."""

import ast
import itertools
import re
import textwrap
import warnings
from collections.abc import Iterator

from branchwise.tasks.grading.extraction import without_thinking
from branchwise.tasks.grading.fences import segments

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
MOST_JOINED = 40  # pieces that one statement may span; it bounds the work on a garbled reply
PYTHON = ("", "python", "python3", "py", "py3")

_TAGGED = re.compile(r"(?s).*<answer>(.*?)(?:</answer>|\Z)")
_TOP_LEVEL = re.compile(r"(?m)^(?![\s#)\]}]|(?:else|elif|except|finally)\b)")
_READS = re.compile(r"\b(?:input\(|stdin\b|open\(0)")
_TEST = re.compile(r"test|Test|check$")


def parsed(source: str) -> list[ast.stmt] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def program_in(solution: str) -> str | None:
    """The valid code of the blocks that matter. It may begin with a function's body alone."""
    reply = without_thinking(solution).replace("\r\n", "\n")
    reply = tagged[1] if (tagged := _TAGGED.match(reply)) else reply
    fenced, bare = _listings(reply)
    for is_enough, listings in itertools.product((_is_whole, _is_substantial), (fenced, bare)):
        if any(map(is_enough, listings)):
            return _joined(listings)
    # Nothing here could be right. It is still shown as the answer.
    return next((one.strip("\n") for one in [*fenced, *bare, reply] if one.strip()), None)


def _listings(reply: str) -> tuple[list[str], list[str]]:
    """The code inside fences, and that outside them."""
    found: tuple[list[str], list[str]] = [], []
    parts, used = [*segments(reply)], 0
    for number, part in enumerate(parts):
        if part.start < used or (part.fenced and part.language not in PYTHON):
            continue
        text, fenced = reply[part.start : part.end], part.fenced
        # A string of several lines may hold fences of its own.
        for later in parts[number + 1 : number + MOST_JOINED] if _is_in_string(text) else ():
            if parsed(longer := textwrap.dedent(reply[part.start : later.end])) is not None:
                text, used = longer, later.end
                break
        is_a_lone_closing = number == 0 and len(parts) == 2 and not parts[1].language
        if code := _valid_part(text):
            found[0 if fenced or (is_a_lone_closing and _is_substantial(code)) else 1].append(code)
    return found


def _is_in_string(text: str) -> bool:
    return bool(text.count('"""') % 2 or text.count("'''") % 2)


def _valid_part(text: str) -> str:
    """Without the prose around the code, or a statement that is garbled or cut off."""
    text = text.rstrip().lstrip("\n")
    if re.match(r"\s+(?:def|class|import|from|async|@)", text) and not _is_body(text):
        text = textwrap.dedent(text).lstrip()  # as inside a Markdown list
    if _is_valid(text):
        return text
    pieces, at = [one for one in _TOP_LEVEL.split(text) if one], 0
    kept: list[str] = []
    while at < len(pieces):
        count = next(_spans(pieces[at : at + MOST_JOINED], may_be_body=not kept), 0)
        statement = "".join(pieces[at : at + count])
        if count and not _is_a_word(statement):
            kept.append(statement)
        at += count or 1
    return "".join(kept).rstrip()


def _spans(pieces: list[str], may_be_body: bool) -> Iterator[int]:
    """The numbers of pieces that make valid code, where a string or a bracket joins them."""
    for count in range(1, len(pieces) + 1):
        text = "".join(pieces[:count])
        if parsed(text) is not None or (may_be_body and _is_valid(text)):
            yield count
        elif not (_is_in_string(text) or _has_open_bracket(text) or pieces[count - 1][0] == "@"):
            return


def _has_open_bracket(text: str) -> bool:
    return sum(map(text.count, "([{")) > sum(map(text.count, ")]}"))


def _is_a_word(statement: str) -> bool:
    """Such as "Done" or "Note: fast", which Python would take too."""
    return bool(re.fullmatch(r"\w+(?:: \w+)?\s*", statement)) and "pass" not in statement


def bodies(program: str, margin: str = "    ") -> tuple[str, str]:
    """As a function's body. A solution is stored stripped, so it may lack its first margin."""
    return margin + program.lstrip(), textwrap.indent(textwrap.dedent(program), margin)


def _is_valid(text: str) -> bool:
    readings = (text, *(f"def f():\n{body}" for body in bodies(text)))
    return any(parsed(reading) is not None for reading in readings)


def _is_body(code: str) -> bool:
    """Whether it returns from a function that it does not define."""
    margin = len(code) - len(code.lstrip(" "))
    outside = re.split(r"(?m)^(?:async def|def|class) ", code[margin:], maxsplit=1)[0]
    is_inner = margin and re.search(rf"(?m)^ {{{margin}}}return\b", code)
    return bool(is_inner or re.search(r"(?m)^\s*(?:.*: )?(?:return|yield)\b", outside))


def _defined(code: str) -> list[ast.stmt]:
    return [one for one in parsed(code) or () if isinstance(one, DEFINITIONS)]


def _is_whole(code: str) -> bool:
    return bool(_is_body(code) or _is_part(code) or _READS.search(code))


def _is_substantial(code: str) -> bool:
    return bool(_is_whole(code) or _defined(code) or re.search(r"\bprint\(|= *lambda\b", code))


def _joined(listings: list[str]) -> str:
    """Later definitions replace earlier ones, as they would in Python."""
    defining = [number for number, code in enumerate(listings) if _is_part(code)]
    body = next((code for code in reversed(listings) if _is_body(code)), None)
    if body and (not defining or body == listings[0]):
        return "\n\n".join([body, *(listings[n] for n in defining if listings[n] != body)])
    scripts = [code for code in listings if _READS.search(code)]
    if not defining:
        last = (scripts or [*filter(_is_substantial, listings)])[-1]
        return "\n\n".join([*(one for one in listings if _only_sets_up(one) and one != last), last])
    kept: list[str] = []
    for number, code in enumerate(listings):
        if code in scripts[:-1]:  # a draft, which would read the input before the final one does
            kept += [ast.unparse(one) for one in parsed(code) or () if _is_definition(one)]
        elif number in defining or code in scripts or _only_sets_up(code):
            kept.append(code)
    return "\n\n".join(kept)


def _is_definition(statement: ast.stmt) -> bool:
    return isinstance(statement, DEFINITIONS + IMPORTS)


def _is_part(code: str) -> bool:
    """Whether it defines more than tests, and more than a signature that is only quoted."""
    return any(
        not (_TEST.match(getattr(one, "name", "")) or _is_stub(one)) for one in _defined(code)
    )


def _is_stub(node: ast.AST) -> bool:
    if isinstance(node, DEFINITIONS):
        return all(map(_is_stub, node.body)) and not getattr(node, "bases", None)
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Pass)


def _only_sets_up(code: str) -> bool:
    statements = parsed(code)
    allowed = (*IMPORTS, ast.Assign, ast.AnnAssign)
    return bool(statements) and all(isinstance(one, allowed) for one in statements or ())


def as_module(source: str) -> str | None:
    """Source that tests can import: it neither demonstrates itself, nor stops where that fails.

    None if it is not valid Python.
    """
    if (statements := parsed(source)) is None or any(map(_returns, statements)):
        return None
    kept: list[ast.stmt] = []
    for one in statements:
        if _is_definition(one):
            kept.append(one)
        elif not _demonstrates(one):
            ignoring = ast.ExceptHandler(ast.Name("BaseException"), None, [ast.Pass()])
            kept.append(ast.Try([one], [ignoring], [], []))
    try:
        return ast.unparse(ast.Module(kept, []))
    except RecursionError:
        return source


def _returns(node: ast.AST) -> bool:
    """Outside any function, which only the compiler would refuse."""
    inner = (one for one in ast.iter_child_nodes(node) if not isinstance(one, ast.expr))
    return isinstance(node, ast.Return) or (
        not isinstance(node, DEFINITIONS) and any(map(_returns, inner))
    )


def _demonstrates(statement: ast.stmt) -> bool:
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    talks = any(isinstance(one, ast.Name) and one.id in ("input", "print") for one in calls)
    defines = any(isinstance(node, (*DEFINITIONS, ast.Lambda)) for node in ast.walk(statement))
    return isinstance(statement, ast.Assert) or (talks and not defines)
