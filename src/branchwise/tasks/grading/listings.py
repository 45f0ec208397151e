"""The Python program in a model's reply, without its prose, drafts and demonstrations."""

import ast
import builtins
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
MOST_LISTINGS = 50  # from the end, for the same reason

_TAGGED = re.compile(r"(?s)<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)")
_MARKUP = re.compile(r"(?m)^<code>|</code>$|(?:<\|(?:endoftext|im_end|eot_id)\|>|</s>)\s*\Z")
_TOP_LEVEL = re.compile(r"(?m)^(?![\s#)\]}]|(?:else|elif|except|finally)\b)")
_READS = re.compile(r"\b(?:input\(|stdin\b|open\(0)")
_WRITES = re.compile(r"\b(?:print|write|writelines)\b")
_TEST = re.compile(r"test|Test")


def parsed(source: str) -> list[ast.stmt] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def program_in(solution: str) -> str | None:
    """The valid code of the blocks that matter. It may begin with a function's body alone."""
    reply = _MARKUP.sub("", without_thinking(solution).replace("\r\n", "\n"))
    tagged = _TAGGED.findall(reply)[-1:]
    found = [listings for text in [*tagged, reply] for listings in _listings(text)]
    for is_enough, listings in itertools.product((_is_whole, _is_substantial), found):
        if any(map(is_enough, listings)):
            return _joined(_without_quotations(listings[-MOST_LISTINGS:])) or listings[-1]
    # Nothing here could be right. It is still shown as the answer.
    return next((one.strip("\n") for one in [*itertools.chain(*found), reply] if one.strip()), None)


def _listings(reply: str) -> tuple[list[str], list[str]]:
    """The code inside fences, and that outside them."""
    found: tuple[list[str], list[str]] = [], []
    parts, used = [*segments(reply)], 0
    for number, part in enumerate(parts):
        if part.start < used:
            continue
        text = reply[part.start : part.end]
        # A string of several lines may hold fences of its own.
        for later in parts[number + 1 : number + MOST_JOINED] if _is_in_string(text) else ():
            if parsed(longer := textwrap.dedent(reply[part.start : later.end])) is not None:
                text, used = longer, later.end
                break
        if code := _valid_part(text):
            found[not part.fenced].append(code)
    return found


def _is_in_string(text: str) -> bool:
    return bool(text.count('"""') % 2 or text.count("'''") % 2)


def _valid_part(text: str) -> str:
    """Without the prose around the code, or a statement that is garbled or cut off."""
    text = text.rstrip().lstrip("\n")
    if text[:1].isspace() and not _is_body(text):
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
    for count, text in enumerate(itertools.accumulate(pieces), 1):
        is_open = sum(map(text.count, "([{")) > sum(map(text.count, ")]}"))
        goes_on = is_open or _is_in_string(text) or pieces[count - 1][0] == "@"
        if count > 1 and goes_on:
            continue
        if parsed(text) is not None or (may_be_body and _is_body(text) and _is_valid(text)):
            yield count
        elif not goes_on:
            return


def _is_a_word(statement: str) -> bool:
    """Such as "Done", "Note: fast" or "O(n)", which Python would take too."""
    return (
        bool(re.fullmatch(r"\w+(?:: \w+)?|O\(.*\)", statement.strip())) and "pass" not in statement
    )


def bodies(program: str, margin: str = "    ") -> tuple[str, str]:
    """As a function's body. A solution is stored stripped, so it may lack its first margin."""
    return margin + program.lstrip(), textwrap.indent(textwrap.dedent(program), margin)


def _is_valid(text: str) -> bool:
    readings = (text, *(f"def f():\n{body}" for body in bodies(text)))
    return any(parsed(reading) is not None for reading in readings)


def _is_body(code: str) -> bool:
    """Whether it returns from a function that it does not define."""
    margin = len(code) - len(code.lstrip(" "))
    outside = re.split(rf"(?m)^ {{0,{margin}}}(?:async def|def|class) ", code, maxsplit=1)[0]
    is_inner = margin and re.search(rf"(?m)^ {{{margin}}}return\b", code)
    return bool(is_inner or re.search(r"(?m)(?:^[ \t]*+|: )(?:return|yield)\b", outside))


def _definitions(code: str) -> list[str]:
    """The names that it defines by more than a signature that is only quoted."""
    statements = parsed(code) or ()
    return [one.name for one in statements if isinstance(one, DEFINITIONS) and not _is_stub(one)]


def _is_stub(node: ast.AST) -> bool:
    if isinstance(node, DEFINITIONS):
        return all(map(_is_stub, node.body)) and not getattr(node, "bases", None)
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Pass)


def _is_whole(code: str) -> bool:
    return bool(_is_body(code) or _definitions(code) or _READS.search(code))


def _is_substantial(code: str) -> bool:
    return bool(re.search(r"\b(?:print\(|def |class )|= *lambda\b", code))


def _without_quotations(listings: list[str]) -> list[str]:
    """An explanation repeats a few of the program's lines, and defines nothing."""
    lines = [{*map(str.strip, code.splitlines())} - {""} for code in listings]
    kept = zip(listings, lines, strict=True)
    return [code for code, own in kept if _definitions(code) or not any(own < one for one in lines)]


def _joined(listings: list[str]) -> str:
    """Later definitions replace earlier ones, as they would in Python."""
    defining = [code for code in listings if _definitions(code)]
    defining = [
        code for code in defining if not all(map(_TEST.match, _definitions(code)))
    ] or defining
    if not defining and (found := [*filter(_is_body, listings)]):
        return found[-1]
    if scripts := [code for code in listings if _READS.search(code) and _WRITES.search(code)]:
        return _around_script(listings, scripts[-1], defining)
    if any(map(_READS.search, listings)) or not defining:  # one script, told in pieces
        return "\n\n".join(code for code in listings if parsed(code))
    end = max(number for number, code in enumerate(listings) if code == defining[-1])
    before = [code for code in listings[: end + 1] if code in defining or _only_sets_up(code)]
    after = (_declarations(code) for code in listings[end + 1 :] if _only_sets_up(code))
    return "\n\n".join([*before, *filter(None, after)])


def _around_script(listings: list[str], script: str, defining: list[str]) -> str:
    """The last whole script, with what other blocks declare, and any block that only starts it."""
    is_started = _declarations(script) != "\n".join(map(ast.unparse, parsed(script) or ()))
    kept = []
    for code in listings:
        if code == script or (script in kept and not is_started and not _definitions(code)):
            kept.append(code)
        elif code in defining or _only_sets_up(code):
            kept.append(_declarations(code))
    return "\n\n".join(dict.fromkeys(filter(None, kept)))


def _declarations(code: str) -> str:
    """Its definitions, its imports, and the assignments that read and show nothing."""
    statements = parsed(code) or ()
    texts = ((one, ast.unparse(one)) for one in statements)
    return "\n".join(
        text
        for one, text in texts
        if isinstance(one, DEFINITIONS + IMPORTS)
        or (isinstance(one, ast.Assign | ast.AnnAssign) and not _READS.search(text))
    )


def _only_sets_up(code: str) -> bool:
    statements = parsed(code) or ()
    return bool(statements) and all(
        isinstance(one, (*IMPORTS, ast.Assign, ast.AnnAssign)) for one in statements
    )


def as_module(source: str) -> str | None:
    """Source that tests can import: it neither demonstrates itself, nor stops where that fails.

    None if it is not valid Python.
    """
    if (statements := parsed(source)) is None or any(map(_returns, statements)):
        return None
    kept: list[ast.stmt] = []
    defined: dict[str, bool] = {}  # by name: whether it returns anything
    for one in statements:
        if isinstance(one, DEFINITIONS):
            returns = any(isinstance(node, ast.Return | ast.Yield) for node in ast.walk(one))
            if returns or not defined.get(one.name):  # or it is a second copy that was cut off
                defined[one.name] = returns
                kept.append(one)
        elif not _demonstrates(one, {*defined}):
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


def _demonstrates(statement: ast.stmt, defined: set[str]) -> bool:
    """Whether it checks, asks or prints, or keeps a result under a name that the program needs."""
    nodes = [*ast.walk(statement)]
    called = {n.func.id for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)}
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    if any(isinstance(node, (*DEFINITIONS, ast.Lambda)) for node in nodes):
        return False
    prints = isinstance(statement, ast.Expr) and "print" in called
    shadows = called & defined and stored & {*defined, *vars(builtins)} - {"_"}
    return isinstance(statement, ast.Assert) or prints or "input" in called or bool(shadows)
