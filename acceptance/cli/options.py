"""Options that take several values, as a shell's `--wheel dist/*.whl` gives them."""

import click


class ManyValues(click.Command):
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
