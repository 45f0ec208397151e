"""The code that a piece of work can reach, found by reading it, and hashed without its comments.

Within branchwise, the unit is a top-level function, class or constant. So a change to one that the
work never names leaves the hashes as they were. The user's code may work in any way, such as
through a registry, so its modules count whole, with the data files that they could read.
"""

import ast
import functools
import importlib.util
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.files import fingerprint

PACKAGE = Path(__file__).parent
# Code that decides no result. Each is a package, a module, or `module:name`.
PLUMBING = (
    *("branchwise.errors", "branchwise.files", "branchwise.journal", "branchwise.progress"),
    *("branchwise.plugins", "branchwise.runtime", "branchwise.sources", "branchwise.search.usage"),
    *("branchwise.stages:run", "branchwise.stages.runtime:StageRun", "branchwise.stages.memory"),
    *("branchwise.workspace.layout", "branchwise.solver.identity"),
    # Of these lists of names, the caller adds the entries that are in use.
    *("branchwise.tasks.registry:TASKS", "branchwise.tasks.registry:GRADERS"),
)
# These name the settings of every stage. The caller adds those that are in use.
UNFOLLOWED = ("branchwise.workspace.params:Params", "branchwise.workspace.sections:Sections")
PIPELINES_OWN = ("data", "models", "reports", "rounds", "inputs", "params.yaml", "dvc.lock")
ON_IMPORT = "<module>"  # stands for the statements that define no name


class _Module(NamedTuple):
    name: str
    file: Path
    edited: tuple[int, int]
    statements: dict[str, list[ast.stmt]]  # by the name that they define
    imports: dict[str, str]  # by local name: `module`, or `module:name`


def code_hashes(
    roots: Iterable[str], home: Path = Path(), without: Iterable[str] = (), whole: bool = True
) -> dict[str, str]:
    """By module, a hash of all that the `roots` reach there. Each is `module` or `module:name`.

    Imports are followed within branchwise, the folder `home`, and the roots' own packages. Without
    `whole`, the user's code is followed by name too.
    """
    waiting = [*roots]
    packages = {"branchwise", *(re.split("[.:]", root)[0] for root in waiting)}
    skipped = (*PLUMBING, *without)
    prefixes = tuple(f"{one}{mark}" for one in skipped for mark in ".:")
    find = functools.cache(
        functools.partial(_find, home=(home := home.resolve()), packages=packages)
    )
    seen: set[str] = set()
    reached: dict[str, set[str]] = defaultdict(set)
    while waiting:
        target = waiting.pop()
        if target in seen or target in skipped or target.startswith(prefixes):
            continue
        seen.add(target)
        module_name, _, names = target.partition(":")
        name, _, rest = names.partition(".")
        module = find(module_name)
        if whole and module and not _is_ours(module_name):
            if name:
                waiting.append(module_name)
            else:
                reached[module_name].update(map(fingerprint, _data_files(module, home)))
        if not name:
            own = [*module.statements, *module.imports] if module else []
            waiting += [f"{module_name}:{one}" for one in own]
        elif module and name in module.statements:
            if rest:
                waiting.append(f"{module_name}:{name}")
                continue
            digest, mentioned, files = _read(module_name, module.file, module.edited, name)
            reached[module_name].add(digest)
            if module.file.parent != home:  # beside a workspace's root lie its outputs
                reached[module_name].update(map(fingerprint, files))
            waiting += () if target in UNFOLLOWED else [*mentioned, f"{module_name}:{ON_IMPORT}"]
        elif module and name in module.imports:
            reached[module_name].add(f"{name}={module.imports[name]}")
            waiting.append(_below(module.imports[name], rest))
        elif find(f"{module_name}.{name}") or (rest and not module):
            waiting.append(_below(f"{module_name}.{name}", rest))
    return {name: fingerprint(sorted(reached[name]))[:12] for name in sorted(reached)}


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "branchwise"


def _data_files(module: _Module, home: Path) -> list[Path]:
    """Those in the module's folder, and those that it names from the workspace's root."""
    folder, found = module.file.parent, []
    if folder.is_relative_to(home) and folder not in (home, home / "stages", home / "flows"):
        found = [one for one in folder.rglob("*") if one.suffix not in (".py", ".pyc")]
    nodes = (node for own in module.statements.values() for one in own for node in ast.walk(one))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    names = (
        one for one in texts if isinstance(one, str) and re.fullmatch(r"\w[\w./-]{0,200}", one)
    )
    found += [home / name for name in names if _is_the_users(name)]
    return sorted({one for one in found if one.is_file() and not one.name.startswith(".")})


def _is_the_users(path: str) -> bool:
    """Not so the pipeline's own files, which DVC watches, and which a stage may be writing."""
    top = path.partition("/")[0]
    return top not in PIPELINES_OWN or path.startswith("data/raw/")


def source_file(module: str, home: Path) -> Path | None:
    """The file of a module that lies in `home`."""
    path = home.joinpath(*module.split("."))
    return next((f for f in (path / "__init__.py", path.with_suffix(".py")) if f.is_file()), None)


def _below(target: str, attributes: str) -> str:
    return f"{target}{'.' if ':' in target else ':'}{attributes}" if attributes else target


def _find(name: str, home: Path, packages: set[str]) -> _Module | None:
    package = name.partition(".")[0]
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    file = source_file(name, PACKAGE.parent if package == "branchwise" else home)
    if not file and package in packages - {"branchwise", "__main__"}:
        spec = importlib.util.find_spec(package)  # of a top-level name, this imports nothing
        places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        file = next(filter(None, (source_file(name, Path(one).parent) for one in places)), None)
    return _parse(name, file, _edited(file)) if file else None


def _edited(file: Path) -> tuple[int, int]:
    return file.stat().st_mtime_ns, file.stat().st_size


@functools.cache
def _parse(name: str, file: Path, edited: tuple[int, int]) -> _Module:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}: {error.msg}") from None
    module = _Module(name, file, edited, {}, {})
    for statement in tree.body:
        match statement:
            case ast.FunctionDef(defined) | ast.AsyncFunctionDef(defined) | ast.ClassDef(defined):
                names = [defined]
            case ast.Assign([ast.Name(defined)]) | ast.AnnAssign(ast.Name(defined)):
                names = [defined]
            case ast.Expr(ast.Constant()) | ast.If(ast.Name("TYPE_CHECKING"), orelse=[]):
                module.imports.update(_imports(statement, module))
                continue
            case ast.Import() | ast.ImportFrom():
                module.imports.update(bound := _imports(statement, module))
                names = [ON_IMPORT] if "*" in bound else []
            case _:
                module.imports.update(_imports(statement, module))
                stored = (n for n in ast.walk(statement) if isinstance(n, ast.Name))
                names = [ON_IMPORT, *(n.id for n in stored if isinstance(n.ctx, ast.Store))]
        for defined in names:
            module.statements.setdefault(defined, []).append(statement)
    return module


def _imports(statement: ast.AST, module: _Module) -> dict[str, str]:
    package = module.name if module.file.stem == "__init__" else module.name.rpartition(".")[0]
    bound = {}
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            for alias in node.names:
                first = alias.name.partition(".")[0]
                bound[alias.asname or first] = alias.name if alias.asname else first
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                whole = alias.name == "*"
                bound[alias.asname or alias.name] = source if whole else f"{source}:{alias.name}"
    return bound


@functools.cache
def _read(
    module_name: str, file: Path, edited: tuple[int, int], name: str
) -> tuple[str, set[str], list[Path]]:
    """A definition's hash, the code that it names, and the data files beside it that it names."""
    module = _parse(module_name, file, edited)
    mentioned: set[str] = set()
    files = []
    for statement in module.statements[name]:
        mentioned.update(_imports(statement, module).values())
        for text in _dotted_names(statement):
            if text.partition(".")[0] in module.statements.keys() | module.imports.keys():
                mentioned.add(f"{module_name}:{text}")
        for node in ast.walk(statement):
            value = node.value if isinstance(node, ast.Constant) else None
            if isinstance(value, str) and re.fullmatch(r"\w[\w.-]{0,80}", value):
                beside = file.with_name(value)
                if beside.suffix == ".py":
                    mentioned.add(f"{module_name.rpartition('.')[0]}.{beside.stem}")
                elif beside.exists() and not (beside / "__init__.py").exists():
                    files.append(beside)
    return fingerprint(_plain(module.statements[name])), mentioned, files


def _dotted_names(node: ast.AST) -> Iterator[str]:
    """`layout.BASE` is one name, so that the rest of `layout` is not reached."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield ".".join([node.id, *attributes])
    for child in ast.iter_child_nodes(node):
        yield from _dotted_names(child)


def _plain(node: Any) -> Any:
    """Without docstrings, or the empty fields that differ from one version of Python to another."""
    if isinstance(node, list):
        kept = (n for n in node if not (isinstance(n, ast.Expr) and type(n.value) is ast.Constant))
        return [*map(_plain, kept)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _plain(value) for name, value in ast.iter_fields(node) if value is not None}
    return [type(node).__name__, {name: value for name, value in fields.items() if value}]
