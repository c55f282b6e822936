"""Which row of the data a prompt is, and what the model's template makes of that row."""

from functools import cache
from typing import Any

from ..job import Job, read_rows
from ..rows.templates import Template, source_in
from ..rows.text_index import shared_start
from ..rows.turns import squash
from ..subject.tokenizer import Tokenizer
from .rollout import Tokens

Row = dict[str, Any]


def messages_of(row: Row) -> list[Row]:
    prompt = row["prompt"]
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


class Prompts:
    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.rows = read_rows(job.data) if job.given_data else []
        self._turns = [[squash(message["content"]) for message in messages_of(row)] for row in self.rows]
        source = source_in(job.model)
        self._template = Template(source, tokenizer.named_tokens) if source else None
        self._must_use_template = job.template == "chat"
        self.row_of = cache(self._row_of)

    def _text(self, tokens: Tokens) -> str:
        return squash(self.tokenizer.decode(list(tokens)))

    def without_padding(self, tokens: Tokens) -> Tokens:
        padding = (self.tokenizer.pad, self.tokenizer.eos, 0)
        return tokens[next((at for at, token in enumerate(tokens) if token not in padding), len(tokens)) :]

    def _row_of(self, tokens: Tokens) -> int | None:
        """Returns the row of which the tokens hold most, among those whose last turn they hold."""
        text = self._text(tokens)
        held = {
            row: sum(len(turn) if turn in text else -1 for turn in turns)
            for row, turns in enumerate(self._turns)
            if turns[-1] in text
        }
        return max(held, key=held.__getitem__, default=None)

    def copies_of(self, row: int) -> int:
        """Counts the rows that a script may not tell from it, since it can leave earlier turns out."""
        return sum(turns[-1] == self._turns[row][-1] for turns in self._turns)

    def end_of_text(self, tokens: Tokens, row: int) -> int:
        """Returns how many of the tokens it takes to hold the row's last turn."""
        turn = self._turns[row][-1]
        return shared_start(len(tokens), lambda size: turn not in self._text(tokens[:size])) + 1

    def _rendered(self, row: int, *, add_generation_prompt: bool) -> Tokens:
        chat = self.rows[row] | {"messages": messages_of(self.rows[row])}
        text = self._template and self._template.render(chat, add_generation_prompt=add_generation_prompt)
        return self.without_padding(tuple(self.tokenizer.encode(text or "")))

    def by_template(self, row: int) -> Tokens:
        """Is empty if the model has no template."""
        return self._rendered(row, add_generation_prompt=True)

    def is_misrendered(self, prompt: Tokens, row: int) -> bool:
        due = self.by_template(row)
        if not due or self._text(prompt) == self._text(due):
            return False
        if self._must_use_template and not isinstance(self.rows[row]["prompt"], str):
            return True
        return prompt == self._rendered(row, add_generation_prompt=False)

    def looks_like_a_chat(self, prompt: Tokens) -> bool:
        row = self.row_of(prompt)
        return any(map(self.tokenizer.is_special, prompt[1:])) or (
            row is not None and prompt == self.by_template(row)
        )
