"""Prints docs/commands.md, from the commands' own help."""

from typing import Any

from typer.main import get_command

from branchwise.cli.main import app

INTRODUCTION = """\
# Commands

Every command writes data to standard output, and progress to standard error. Its exit status is 0
when it is done, 1 when it has failed, and 2 for bad input.

`make docs` generates this page from the commands' help.
"""


def page() -> str:
    group: Any = get_command(app)
    return "\n".join([INTRODUCTION, *(_section(*one) for one in group.commands.items())])


def _section(name: str, command: Any) -> str:
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    usage = " ".join(["branchwise", name, *(one.metavar for one in arguments)])
    lines = [f"## {name}", "", f"`{usage}`", "", " ".join(command.help.split())]
    if described := [one for one in command.params if one.help or one not in arguments]:
        lines += ["", "| Option | Meaning |", "| --- | --- |", *map(_row, described)]
    return "\n".join(lines) + "\n"


def _row(option: Any) -> str:
    names = [] if option.param_type_name == "argument" else option.opts + option.secondary_opts
    written = " ".join(filter(None, [" / ".join(names), option.metavar]))
    has_default = option.default is not None and not isinstance(option.default, bool)
    meaning = [option.help, f"The default is `{option.default}`." if has_default else ""]
    return f"| `{written}` | {' '.join(filter(None, meaning))} |"


if __name__ == "__main__":
    print(page(), end="")
