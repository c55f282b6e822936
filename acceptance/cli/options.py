"""Kinds of option that several commands share."""

from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)
config_option = click.option(
    "--config", type=PATH, default="acceptance.yml", show_default=True, help="The cases."
)


class Duration(click.ParamType[float]):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        from acceptance.contracts.config import seconds_of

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
