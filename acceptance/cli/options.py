"""Options that take several values, as a shell's `--wheel dist/*.whl` gives them."""

import click


class ManyValues(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        many = {name for option in self.params if option.multiple for name in option.opts}
        words: list[str] = []
        current = None
        for word in args:
            if word.startswith("-"):
                name = word.partition("=")[0]
                current = name if name in many else None
            elif current and words[-1] != current:
                words.append(current)
            words.append(word)
        return super().parse_args(ctx, words)
