"""Holds a sequence against the rows that it was made from."""

import itertools
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ..encoding import IGNORED, encode
from ..job import Job
from .row_finder import ANSWER, SYSTEM, TOOL, USER, Match, RowFinder, Turns, squash
from .sequences import Decoder, Segment, Sequence
from .templates import Template, source_in

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Row = dict[str, Any]
Finding = tuple[str, str]
"""Its kind, and what it is about beside the row."""

_ROLES = {"user": USER, "assistant": ANSWER, "system": SYSTEM, "tool": TOOL}
# A token may straddle the border between a template's words and an answer.
_STRADDLE = 1
_SLACK, _TELLING, _USUAL_OVERHEAD = 2, 8, 32


class Turn(NamedTuple):
    role: int
    text: str
    """Squashed."""
    tokens: int
    name: str
    message: Row
    last: bool
    """Whether it is of the row's last message."""


def _pieces(message: Row) -> Iterator[str]:
    """What any template keeps of it. They drop earlier reasoning, and each writes JSON in its own way."""
    yield (
        message["content"].rpartition("</think>")[2] if message["role"] == "assistant" else message["content"]
    )
    yield from (call["function"]["name"] for call in message.get("tool_calls", ()))


def _strings(value: Any) -> Iterator[str]:
    """Those of a call's arguments that read the same in JSON."""
    if isinstance(value, str) and json.dumps(value) == f'"{value}"':
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


class RowReader:
    def __init__(
        self, job: Job, tokenizer: "PreTrainedTokenizerBase", rows: list[Row], limit: int | None
    ) -> None:
        self._job, self._tokenizer, self._rows, self.limit = job, tokenizer, rows, limit
        self.decoder = Decoder(tokenizer, job.model)
        self._of_text, self.segments = cache(self.decoder.of_text), cache(self.decoder.segments)
        self._turns = [list(self._turns_of(row)) for row in rows]
        self._finder = RowFinder([tuple(turn[:2] for turn in turns) for turns in self._turns])
        self._find = cache(self._finder.find)
        own, saved = source_in(job.model), source_in(job.output)
        kind = (job.template or "").removeprefix("maybe-")
        source = {"chat": own, "exported": saved if saved != own else None}.get(kind)
        self._template = Template(source, dict(tokenizer.special_tokens_map)) if source else None
        self._overhead, self._longest = float(_USUAL_OVERHEAD), 0
        self.rendered: set[int] = set()
        self.findings: dict[str, dict[str, None]] = defaultdict(dict)

    def _turns_of(self, row: Row) -> Iterator[Turn]:
        messages = row.get("messages") or [{"role": "assistant", "content": row["text"]}]
        for number, message in enumerate(messages, 1):
            role, last = _ROLES[message["role"]], number == len(messages)
            name = "the system prompt" if role == SYSTEM else f"turn {number}"
            for piece in (piece for piece in map(self._of_text, _pieces(message)) if piece.text):
                yield Turn(role, piece.text, len(piece.ids), name, message, last)

    def matches(self, segment: Segment) -> list[Match]:
        return self._find(segment.text, segment.marks)

    def _tokens(self, row: int) -> int:
        """Without the template."""
        beside = [
            self._rows[row].get("tools", ""),
            *(t.message.get("tool_calls", "") for t in self._turns[row]),
        ]
        thoughts = (turn.message["content"].rpartition("</think>")[0] for turn in self._turns[row])
        others = sum(len(self._of_text(str(one)).ids) for one in (*beside, *thoughts) if one)
        return sum(turn.tokens for turn in self._turns[row]) + others

    def _examples(self) -> Iterator[tuple[Turns, str]]:
        """Rows whose words stand in no template, as the known template renders them."""
        for roles in (
            ["user", "assistant"],
            ["system", *["user", "assistant"] * 2],
            ["user", "assistant"] * 2,
        ):
            row = {"messages": [{"role": role, "content": f"zq{at}xj"} for at, role in enumerate(roles)]}
            if self._job.template == "plain":
                text = self.decoder.decode(encode(self._tokenizer, row)["input_ids"])
            else:
                text = (self._template and self._template.render(row)) or ""
            yield tuple(turn[:2] for turn in self._turns_of(row)), squash(text)

    def learn(self, sequences: list[Sequence]) -> None:
        """The template's words, and how many tokens they add to a turn."""
        segments = [segment for sequence in set(sequences) for segment in self.segments(sequence)]
        self._finder.learn((segment.text for segment in segments), self._examples())
        self._longest = max((len(segment.ids) for segment in segments), default=0)
        overheads = [
            (len(segment.ids) - sum(turn.tokens for match in found for turn in self._turns[match.row]))
            / sum(len(match.spans) for match in found)
            for segment in segments
            if (found := self.matches(segment)) and all(match.complete for match in found)
        ]
        self._overhead = max(overheads, default=self._overhead)

    def is_too_long(self, row: int, limit: int) -> bool:
        return self._tokens(row) + self._overhead * len(self._turns[row]) >= limit - _SLACK

    def _rendering(self, row: int) -> Segment | None:
        exported = "exported" in (self._job.template or "")
        if not self._template or (exported and any("tool" in str(key) for key in self._keys(row))):
            return None  # An exported template knows nothing of tools.
        text = self._template.render(self._rows[row])
        return self.decoder.of_text(text) if text else None

    def _keys(self, row: int) -> list[str]:
        return [*self._rows[row], *(key for turn in self._turns[row] for key in turn.message)]

    def _against_template(self, segment: Segment, match: Match, rendering: Segment) -> Iterator[Finding]:
        def words(one: Segment, stop: int) -> str:
            plain = (run for run in one.runs if run.special is None and run.offset < stop)
            return "".join(one.text[run.offset : min(run.offset + run.size, stop)] for run in plain)

        last = self._turns[match.row][-1].text
        stop = rendering.text.rfind(last) + len(last)
        if self._job.template in ("chat", "exported"):
            self.rendered.add(match.row)
            yield "misrendered", ""
        elif (
            stop >= len(last)
            and match.length < len(own := words(rendering, stop))
            and own in words(segment, len(segment.text))
        ):
            self.rendered.add(match.row)
            # It is the template. A trainer may end the last answer with another token than the template's.
            ends = any(run.special is not None and run.offset == match.spans[-1][2] for run in segment.runs)
            due = any(run.special is not None and run.offset == stop for run in rendering.runs)
            if rendering.text[:stop] not in segment.text or (due and not ends and not self._is_full(segment)):
                yield "misrendered", "its special tokens"

    def _is_full(self, segment: Segment) -> bool:
        return len(segment.ids) >= (self.limit or self._longest + _SLACK + 1) - _SLACK

    def _of_cut(self, segment: Segment, match: Match) -> Iterator[Finding]:
        turns, sizes = (
            self._turns[match.row],
            {at: span[2] - span[1] for at, span in zip(match.turns, match.spans, strict=True)},
        )
        if self.limit and (self._is_full(segment) or self.is_too_long(match.row, self.limit)):
            return
        lacking = [at for at, turn in enumerate(turns) if sizes.get(at) != len(turn.text)]
        # What a limit leaves is the start of a turn, and the first turns.
        altered = [
            at
            for at in lacking
            if (at < match.turns[-1] and at not in sizes)
            or (
                len(turns[at].text) > sizes.get(at, 0) + _TELLING
                and turns[at].text[-_TELLING:] in segment.text
            )
        ]
        if altered and (
            self.limit
            or len(segment.ids) < self._longest
            or not self.is_too_long(match.row, self._longest + 2 * _TELLING)
        ):
            yield "altered", turns[altered[0]].name
        elif lacking:
            yield "truncated", turns[lacking[0]].name

    def _spaced(self, segment: Segment) -> str:
        return unicodedata.normalize("NFKC", self.decoder.decode(list(segment.ids)))

    def _of_spaces(self, segment: Segment, match: Match, rendering: Segment | None) -> Iterator[Finding]:
        """A template may trim a turn, or change it. What it does is not the trainer's doing."""
        spaced, rendered = self._spaced(segment), rendering and self._spaced(rendering)
        for turn in (turn for turn in self._turns[match.row] if "tool_calls" not in turn.message):
            own = self._of_text(next(_pieces(turn.message)))
            text, plain = self._spaced(own).strip(), all(run.special is None for run in own.runs)
            if plain and text not in spaced and text in (rendered or text):
                yield "altered", f"the white space of {turn.name}"

    def _of_lines(self, segment: Segment, rendering: Segment) -> Iterator[Finding]:
        """Only line breaks: some tokenizers put a space before each piece that they encode."""
        fed, due = (re.sub(r"[^\S\n]", "", self._spaced(one)) for one in (segment, rendering))
        certain = self._job.template in ("chat", "exported")
        if (certain or any(run.special is not None for run in rendering.runs)) and due.strip() not in fed:
            yield "misrendered", "its line breaks"

    def _of_tools(self, segment: Segment, match: Match) -> Iterator[Finding]:
        row = self._rows[match.row]
        calls = (call for turn in self._turns[match.row] for call in turn.message.get("tool_calls", ()))
        wanted = [(tool["function"]["name"], "its tools") for tool in row.get("tools", ())]
        wanted += [
            (text, "a call's arguments")
            for call in calls
            for text in _strings(call["function"].get("arguments"))
        ]
        for text, what in wanted:
            calls_before = (
                sum(t.text == self._of_text(text).text for t in self._turns[match.row])
                if what == "its tools"
                else 0
            )
            if segment.text.count(self._of_text(text).text) <= calls_before:
                yield "altered", what

    def _of_text_in(self, segment: Segment, match: Match) -> Iterator[Finding]:
        if self._job.template == "plain":
            own = encode(self._tokenizer, self._rows[match.row], supervise=self._job.supervise)
            if (
                match.complete
                and tuple(own["input_ids"])
                != segment.ids[: len(own["input_ids"]) + (self.decoder.pad != self.decoder.eos)]
            ):
                yield "misrendered", ""
            self.rendered.add(match.row)
            if not match.complete and tuple(own["input_ids"]) == segment.ids and self._is_full(segment):
                return
        rendering = self._rendering(match.row)
        if rendering and rendering.text in segment.text:
            self.rendered.add(match.row)
            yield from list(self._of_spaces(segment, match, rendering)) or self._of_lines(segment, rendering)
        elif not match.complete:
            yield from self._of_cut(segment, match)
        else:
            yield from self._of_spaces(segment, match, None)
            yield from self._of_tools(segment, match)
            if rendering and not (
                self._is_full(segment) and segment.text.endswith(rendering.text[: len(segment.text)])
            ):
                yield from self._against_template(segment, match, rendering)

    def _of_labels(self, segment: Segment, match: Match) -> Iterator[Finding]:
        row, marks = self._rows[match.row], segment.marks
        ends = {run.offset: run.supervised for run in reversed(segment.runs) if run.special is not None}
        for number, (role, start, end) in zip(match.turns, match.spans, strict=True):
            turn = self._turns[match.row][number]
            if not match.complete and end - start < _TELLING:
                continue  # It may be the template's words.
            whole = end - start == len(turn.text)
            own = marks[start : end if whole else end - _SLACK]
            if role != ANSWER:
                if own.count("1") > _STRADDLE * (len(own) > 1) and not row.get("train_on_prompt"):
                    yield "supervised_prompts", ""
                if own.count("0") > _STRADDLE * (len(own) > 1):
                    yield "unsupervised_prompts", ""
            elif "weight" in turn.message:
                yield from [("supervised_unweighted", turn.name)] * ("1" in own)
            elif "0" in own:
                yield "unsupervised_last_answers" if turn.last else "unsupervised_answers", ""
            elif "tool_calls" not in turn.message:
                plain = (
                    "messages" in row
                    and "</think>" not in turn.message["content"]
                    and not row.get("train_on_prompt")
                )
                yield from [("supervised_lead_ins", "")] * (plain and marks[start - 1 : start] == "1")
                yield from [("supervised_history", turn.name)] * (not turn.last)
                if whole and ends.get(end) is False:
                    yield "unsupervised_endings", ""
                elif match.complete and turn.last and end not in ends and not self._is_full(segment):
                    yield "unterminated", ""

    def _of_specials(self, segment: Segment, matches: list[Match]) -> Iterator[str]:
        """Those that the rows do not spell out themselves."""
        decoder, spans = self.decoder, [span for match in matches for span in match.spans]
        outside = [
            run
            if run.special is not None and not any(start <= run.offset < end for _, start, end in spans)
            else None
            for run in segment.runs
            if run.size or run.special is not None
        ]
        if decoder.pad not in (decoder.eos, decoder.bos) and any(
            run and run.supervised and run.special == decoder.pad for run in outside
        ):
            yield "supervised_padding"
        for one, other in itertools.pairwise(outside):
            if one and other and one.special == other.special:
                starts = one.special == decoder.bos and (
                    decoder.bos not in (decoder.eos, decoder.pad) or not one.offset
                )
                joins = decoder.bos == decoder.eos and len(matches) > 1
                if starts or (other.supervised and not joins):
                    yield "doubled"

    def _of_tokens(self, sequence: Sequence, labels: tuple[int, ...]) -> Iterator[str]:
        tokens = [t for t in zip(sequence.ids, labels, sequence.attended, strict=True) if t[1] != IGNORED]
        # Some templates teach the end of one turn at the first token of the next.
        if any(label not in (token, self.decoder.eos) for token, label, _ in tokens):
            yield "misaligned"
        if not all(attended for *_, attended in tokens):
            yield "supervised_padding"
        hidden = {token for token, seen in zip(sequence.ids, sequence.attended, strict=True) if not seen}
        # A trainer may pad with any one token, and sequences_of pads with 0.
        if len(hidden - {0, self.decoder.eos}) > 1:
            yield "hidden_text"

    def _of_segment(self, segment: Segment, *, labelled: bool) -> Iterator[str]:
        matches = self.matches(segment)
        if not matches:
            yield "unrecognised"
        elif labelled and not any(segment.supervised[1:]):
            yield "unsupervised"
        if self.limit and len(segment.ids) > self.limit + 1:
            yield "overlong"
        if matches and all(match.complete and match.known for match in matches):
            renderings = (self._rendering(match.row) for match in matches if len(matches) == 1)
            if not any(rendering and rendering.text == segment.text for rendering in renderings):
                yield from self._of_specials(segment, matches)

    def note(self, kind: str, place: str) -> None:
        self.findings[kind][place] = None

    def read(self, sequence: Sequence, place: str | None) -> list[Match]:
        """Without a place it may be of other data, and only whole rows are looked at."""
        labelled, found = sequence.labels is not None, []
        for kind in self._of_tokens(sequence, sequence.labels) if sequence.labels and place else ():
            self.note(kind, str(place))
        for segment in self.segments(sequence):
            matches = [match for match in self.matches(segment) if place or match.complete]
            alone = f"row {matches[0].row + 1}" if len(matches) == 1 and matches[0].known else place
            for kind in self._of_segment(segment, labelled=labelled) if place else ():
                self.note(kind, str(alone))
            for match in (match for match in matches if match.known):
                labels = self._of_labels(segment, match) if labelled else ()
                for kind, what in (*self._of_text_in(segment, match), *labels):
                    self.note(kind, f"row {match.row + 1}" + (f" ({what})" if what else ""))
            found += matches
        return found
