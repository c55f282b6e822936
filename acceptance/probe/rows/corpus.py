"""The data's rows as text, and which of them a sequence holds."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from ..encoding import Encoded, encode
from ..job import Job
from ..marks import IMAGE
from ..subject.images import Images, as_parts, open_image
from ..subject.tokenizer import Tokenizer
from .row_finder import RowFinder
from .sequences import Decoder, Segment, Sequence
from .templates import Template, source_in
from .turns import ANSWER, SYSTEM, TOOL, USER, Match, Turns, squash

Row = dict[str, Any]
Finding = tuple[str, str]
"""Its kind, and what it is about beside the row."""

SLACK = 2
"""How far a count of tokens or characters may be off, since a token can straddle a border."""
_ROLES = {"user": USER, "assistant": ANSWER, "system": SYSTEM, "tool": TOOL}
_USUAL_OVERHEAD = 32


class Turn(NamedTuple):
    role: int
    text: str
    """Squashed."""
    tokens: int
    name: str
    message: Row
    last: bool
    """Whether it is of the row's last message."""


def pieces_of(message: Row) -> Iterator[str]:
    """What any template keeps of it. They drop earlier reasoning, and each writes JSON in its own way."""
    if message["role"] == "assistant":
        yield message["content"].rpartition("</think>")[2]
    else:
        yield message["content"]
    yield from (call["function"]["name"] for call in message.get("tool_calls", ()))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str) and json.dumps(value) == f'"{value}"':
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def arguments_of(message: Row) -> Iterator[str]:
    """Those of its calls' arguments that read the same in JSON."""
    return _strings([call["function"].get("arguments") for call in message.get("tool_calls", ())])


def thought_of(message: Row) -> str:
    return str(message["content"].rpartition("</think>")[0].rpartition("<think>")[2])


def _template_source(job: Job) -> str | None:
    kind = (job.template or "").removeprefix("maybe-")
    of_the_model = source_in(job.model)
    if kind == "chat":
        return of_the_model
    saved = source_in(job.output)
    return saved if kind == "exported" and saved != of_the_model else None


def _roles_and_texts(turns: Iterable[Turn]) -> Turns:
    return tuple((turn.role, turn.text) for turn in turns)


class Corpus:
    def __init__(
        self, job: Job, tokenizer: Tokenizer, rows: list[Row], limit: int | None, images: Images | None = None
    ) -> None:
        self.job = job
        self.tokenizer = tokenizer
        self._images = images
        self._given = rows
        self.rows = rows = [self._with_image_tokens(row) for row in rows]
        self._image_tokens = list(map(self._count_image_tokens, range(len(rows))))
        """Counting them also teaches `images` every token that the data's images bring."""
        self.limit = limit
        self.decoder = Decoder(tokenizer, images)
        self.of_text = cache(self.decoder.of_text)
        self.segments = cache(self.decoder.segments)
        self.turns = [list(self._turns_of(row)) for row in rows]
        keys = [_roles_and_texts(turns) for turns in self.turns]
        self._finder = RowFinder(keys)
        self._find = cache(self._finder.find)
        alike: dict[Turns, dict[str, int]] = defaultdict(dict)
        for at, key in enumerate(keys):
            alike[key].setdefault(json.dumps(rows[at]), at)
        self.variants = [alike[key].values() for key in keys]
        """For each row: the different rows with the same turns, the first of them first."""
        source = _template_source(job)
        self._template = Template(source, tokenizer.named_tokens) if source else None
        self._overhead = float(_USUAL_OVERHEAD)
        """How many tokens the template adds to a turn."""
        self.longest = 0

    def _with_image_tokens(self, row: Row) -> Row:
        """Returns the row with one image token in the place of each image's mark."""
        if not (self._images and "images" in row):
            return row
        token = self.tokenizer.decode([self._images.token])
        return row | {
            "messages": [one | {"content": one["content"].replace(IMAGE, token)} for one in row["messages"]]
        }

    def _count_image_tokens(self, row: int) -> int:
        paths = self.rows[row].get("images")
        if not (self._images and paths):
            return 0
        return len(self._images.of_images([open_image(path, self.job.image_pixels) for path in paths]).ids)

    def _turns_of(self, row: Row) -> Iterator[Turn]:
        messages = row.get("messages") or [{"role": "assistant", "content": row["text"]}]
        for number, message in enumerate(messages, 1):
            role = _ROLES[message["role"]]
            is_last = number == len(messages)
            name = "the system prompt" if role == SYSTEM else f"turn {number}"
            for piece in map(self.of_text, pieces_of(message)):
                if piece.text:
                    yield Turn(role, piece.text, len(piece.ids), name, message, is_last)

    def as_the_recipe_encodes(self, row: Row, supervise: str = "answers") -> Encoded:
        tokenizer = self.tokenizer
        return encode(
            row, tokenizer.encode_as_the_recipe_does, tokenizer.eos, tokenizer.max_length, supervise
        )

    def matches(self, segment: Segment) -> list[Match]:
        return self._find(segment.text, segment.marks)

    def _tokens(self, row: int) -> int:
        """Counts the tokens of a row, without those of the template."""
        messages = self.rows[row].get("messages", ())
        beside = [self.rows[row].get("tools"), *(message.get("tool_calls") for message in messages)]
        beside += map(thought_of, messages)
        in_turns = sum(turn.tokens for turn in self.turns[row])
        return (
            in_turns
            + self._image_tokens[row]
            + sum(len(self.of_text(str(part)).ids) for part in beside if part)
        )

    def _examples(self) -> Iterator[tuple[Turns, str]]:
        """Yields rows whose text stands in no template, as the known template renders them."""
        for roles in (
            ["user", "assistant"],
            ["system", *["user", "assistant"] * 2],
            ["user", "assistant"] * 2,
        ):
            row = {"messages": [{"role": role, "content": f"zq{at}xj"} for at, role in enumerate(roles)]}
            if self.job.template == "plain":
                text = self.tokenizer.decode(self.as_the_recipe_encodes(row).ids)
            else:
                text = (self._template and self._template.render(row)) or ""
            yield _roles_and_texts(self._turns_of(row)), squash(text)

    def learn(self, sequences: list[Sequence]) -> None:
        """Learns the template's text, and how many tokens they add to a turn."""
        segments = [segment for sequence in set(sequences) for segment in self.segments(sequence)]
        self._finder.learn((segment.text for segment in segments), self._examples())
        self.longest = max((segment.length for segment in segments), default=0)
        overheads = []
        for segment in segments:
            matches = self.matches(segment)
            if matches and all(match.complete for match in matches):
                of_rows = sum(max(map(self._tokens, self.variants[match.row])) for match in matches)
                turns = sum(len(match.spans) for match in matches)
                overheads.append((segment.length - of_rows) / turns)
        self._overhead = max(max(overheads, default=self._overhead), 0)

    def is_too_long(self, row: int, limit: int) -> bool:
        return self._tokens(row) + self._overhead * len(self.turns[row]) >= limit - SLACK

    def is_full(self, segment: Segment) -> bool:
        if self.limit:
            return segment.length >= self.limit - SLACK
        return segment.length > self.longest

    def lead_in(self, row: int, message: Row) -> int:
        """How many characters before an answer the model's own template has the model write."""
        if not self._template or "chat" not in (self.job.template or ""):
            return 0
        index = next(at for at, other in enumerate(self.rows[row]["messages"]) if other is message)
        return len(self.of_text(self._template.lead_in(self.rows[row], index)).text)

    def _rendering_with_images(self, row: Row, images: Images, template: Template) -> Segment | None:
        text = template.render(row | {"messages": list(map(as_parts, row["messages"]))})
        token = self.tokenizer.decode([images.token])
        return self.decoder.of_text(text.replace(images.mark, token)) if text else None

    def rendering(self, row: int) -> Segment | None:
        keys = [*self.rows[row], *(key for turn in self.turns[row] for key in turn.message)]
        exported = "exported" in (self.job.template or "")
        if not self._template or (exported and any("tool" in str(key) for key in keys)):
            return None  # An exported template knows nothing of tools.
        if self._images and "images" in self.rows[row]:
            return (
                None
                if exported
                else self._rendering_with_images(self._given[row], self._images, self._template)
            )
        text = self._template.render(self.rows[row])
        return self.decoder.of_text(text) if text else None
