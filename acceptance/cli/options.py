"""Kinds of option that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

PATH = click.Path(path_type=Path)
Decorated = TypeVar("Decorated", bound=Callable[..., Any])


class Duration(click.ParamType[float]):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        from acceptance.contracts.fields import seconds_of

        try:
            return float(seconds_of(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class ManyValues(click.Command):
    """Lets options take several values, as a shell's `--wheel dist/*.whl` gives them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        many = {name for option in self.params if option.multiple for name in option.opts}
        words: list[str] = []
        current = None
        for word in args:
            if not word or (word.startswith("--") and word.endswith("=")):
                # As a path it would mean the working directory.
                raise click.UsageError("An argument is empty. Is a shell variable unset?", ctx)
            if word.startswith("-"):
                name = word.partition("=")[0]
                current = name if name in many else None
            elif current and words[-1] != current:
                words.append(current)
            words.append(word)
        return super().parse_args(ctx, words)


config = click.option("--config", type=PATH, help="The cases.  [default: acceptance.yml]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
cases = click.option("--case", multiple=True, metavar="NAME...", help="Only these cases.")
gpu_wait = click.option(
    "--gpu-wait", type=Duration(), default="2h", show_default=True, help="For each lease."
)

EXECUTOR = click.Choice(["local", "slurm"])
executor = click.option(
    "--executor",
    type=EXECUTOR,
    default="local",
    show_default=True,
    help="Where jobs run: here, or on a cluster.",
)

releases_index = click.option(
    "--index-url", metavar="URL", help="Where the project's own releases are, if not on the default index."
)


def candidates(command: Decorated) -> Decorated:
    for flag, name, shape, text in (
        ("--from-index", "pins", "NAME==VERSION...", "Released versions instead."),
        ("--wheel", "wheels", "PATH|DIR|GLOB...", "Candidate wheels and sdists."),
    ):
        command = click.option(flag, name, multiple=True, metavar=shape, help=text)(command)
    return command


_QUICK_START = {
    "model": (
        str,
        "One case with this model, and no config. Beside --config: its cases of this model, or a new one.",
    ),
    "recipe": (str, "With --model: trainer or llamafactory."),
    "device": (str, "With --model: cuda or cpu."),
    "ranks": (int, "With --model: how many."),
}


def quick_start(command: Decorated) -> Decorated:
    for name, (kind, text) in reversed(_QUICK_START.items()):
        command = click.option(f"--{name}", type=kind, help=text)(command)
    return command


def take_quick_start(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given.pop(name) for name in _QUICK_START}


def report_files(command: Decorated) -> Decorated:
    for name, what in (("markdown", "a summary"), ("junit", "JUnit XML"), ("html", "a page with charts")):
        command = click.option(f"--{name}", type=PATH, metavar="FILE", help=f"Write {what}.")(command)
    return command
