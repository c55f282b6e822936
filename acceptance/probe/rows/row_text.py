"""Holds a sequence's text against its row, and against the template's rendering of that."""

import re
import unicodedata
from collections.abc import Iterator

from ..encoding import encode
from .corpus import SLACK, TELLING, Corpus, Finding, arguments_of, pieces_of, thought_of
from .row_finder import ANSWER, Match
from .sequences import Segment

_SHORT_END = 5


def _words(segment: Segment, start: int, stop: int, *, supervised: bool = False) -> str:
    """Without special tokens."""
    runs = (run for run in segment.runs if run.special is None and run.supervised >= supervised)
    return "".join(segment.text[max(run.offset, start) : min(run.offset + run.size, stop)] for run in runs)


class RowText:
    def __init__(self, corpus: Corpus, segment: Segment, match: Match) -> None:
        self._corpus, self._segment, self._match = corpus, segment, match
        self._row, self._turns = corpus.rows[match.row], corpus.turns[match.row]
        self._certain, self._full = corpus.job.template in ("chat", "exported"), corpus.is_full(segment)
        self.rendered = False
        """Whether it was compared with a rendering."""

    def _against_template(self, rendering: Segment) -> Iterator[Finding]:
        segment, match, last = self._segment, self._match, self._turns[-1].text
        stop = rendering.text.rfind(last) + len(last)
        if self._certain:
            self.rendered = True
            yield "misrendered", ""
        elif (
            stop >= len(last)
            and match.length < len(own := _words(rendering, 0, stop))
            and own in _words(segment, 0, len(segment.text))
        ):
            self.rendered = True
            # It is the template. A trainer may end the last answer with another token than the template's.
            ends = any(run.special is not None and run.offset == match.spans[-1][2] for run in segment.runs)
            due = any(run.special is not None and run.offset == stop for run in rendering.runs)
            if rendering.text[:stop] not in segment.text or (due and not ends and not self._full):
                yield "misrendered", "its special tokens"

    def _has_another_answer(self, number: int, found: int) -> bool:
        """What a cut leaves of an answer is its start. Here another text is learnt, to its end."""
        segment, spans, turn = self._segment, self._match.spans, self._turns[number]
        learnt = _words(segment, spans[-1][2], len(segment.text), supervised=True)
        plain = turn.role == ANSWER and not (thought_of(turn.message) or "tool_calls" in turn.message)
        prompts = any("1" in segment.marks[start:end] for role, start, end in spans if role != ANSWER)
        rest = turn.text[found:]
        fits = not learnt or any(learnt.endswith(rest[:size]) for size in range(1, TELLING))
        ends = any(run.special is not None and run.supervised for run in segment.runs[-2:])
        return plain and ends and not prompts and not fits

    def _has_its_end(self, number: int, found: int) -> bool:
        text, spans = self._turns[number].text, dict(zip(self._match.turns, self._match.spans, strict=True))
        if len(text) > found + TELLING:
            return text[-TELLING:] in self._segment.text
        between = number in spans and number + 1 in spans and len(text) >= found + _SHORT_END
        return between and text[-_SHORT_END:] in self._segment.text[spans[number][2] : spans[number + 1][1]]

    def _is_no_cut(self, number: int, found: int) -> bool:
        """Whether a turn differs in a way that no limit explains, however long the row is.

        A cut only takes text away. Here other text stands in the turn's place.
        """
        segment, text = self._segment, self._turns[number].text
        spans = dict(zip(self._match.turns, self._match.spans, strict=True))
        start = spans[number][1] if number in spans else spans[number - 1][2] if number - 1 in spans else 0
        end = segment.text.find(text[-TELLING:], start) if len(text) > found + TELLING else -1
        if end >= 0:
            return end + TELLING - start >= len(text) - SLACK and (number in spans or number > 0)
        if number < self._match.turns[-1] or self._turns[number].role != ANSWER:
            return False
        after = self._match.spans[-1][2]
        learnt = _words(segment, after, len(segment.text), supervised=True).rstrip("\ufffd")
        if len(learnt) < _SHORT_END or learnt[-_SHORT_END:] in text:
            return False
        if self._has_another_answer(number, found):
            return True
        # Where prompts are learnt too, so are the template's words.
        template = self._corpus.rendering(self._match.row)
        in_template = template and learnt[-_SHORT_END:] in _words(template, 0, len(template.text))
        room = len(learnt) + found >= len(text) - SLACK
        return room and not in_template and (number in spans or len(text) > 2 * TELLING)

    def _of_cut(self) -> Iterator[Finding]:
        corpus, segment, match, turns = self._corpus, self._segment, self._match, self._turns
        sizes = {at: span[2] - span[1] for at, span in zip(match.turns, match.spans, strict=True)}
        if corpus.limit and (self._full or corpus.is_too_long(match.row, corpus.limit)):
            return
        lacking = [at for at, turn in enumerate(turns) if sizes.get(at) != len(turn.text)]
        # What a limit leaves is the start of a turn, and the first turns.
        altered = [
            at
            for at in lacking
            if (at < match.turns[-1] and at not in sizes)
            or self._has_its_end(at, sizes.get(at, 0))
            or (at >= match.turns[-1] and at == lacking[0] and self._has_another_answer(at, sizes.get(at, 0)))
        ]
        if lacking and self._is_no_cut(lacking[0], sizes.get(lacking[0], 0)):
            yield "altered", turns[lacking[0]].name
        elif altered and (
            corpus.limit
            or len(segment.ids) < corpus.longest
            or not corpus.is_too_long(match.row, corpus.longest + 2 * TELLING)
        ):
            yield "altered", turns[altered[0]].name
        elif lacking:
            yield "truncated", turns[lacking[0]].name

    def _spaced(self, segment: Segment) -> str:
        return unicodedata.normalize("NFKC", self._corpus.tokenizer.decode(list(segment.ids)))

    def _of_spaces(self, rendering: Segment | None) -> Iterator[Finding]:
        """A template may trim a turn, or change it. What it does is not the trainer's doing."""
        if "tokens" in self._row:  # Words that come apart have no white space of their own.
            return
        spaced, rendered = self._spaced(self._segment), rendering and self._spaced(rendering)
        for turn in (turn for turn in self._turns if "tool_calls" not in turn.message):
            own = self._corpus.of_text(next(pieces_of(turn.message)))
            text, plain = self._spaced(own).strip(), all(run.special is None for run in own.runs)
            if plain and text not in spaced and text in (rendered or text):
                yield "altered", f"the white space of {turn.name}"

    def _around(self, rendering: Segment) -> Iterator[Finding]:
        """Of white space, only line breaks: some tokenizers put a space before each piece that they get."""
        segment, start = self._segment, self._segment.text.index(rendering.text)
        if not (self._certain or any(run.special is not None for run in rendering.runs)):
            return
        fed, due = (re.sub(r"[^\S\n]", "", self._spaced(one)) for one in (segment, rendering))
        if due.strip() not in fed:
            yield "misrendered", "its line breaks"
        after = _words(segment, start + len(rendering.text), len(segment.text), supervised=not self._certain)
        alone = len(self._corpus.matches(segment)) == 1 and not self._full
        if alone and (after or (self._certain and _words(segment, 0, start))):
            yield "altered", "other text stands beside it"

    def _of_tools(self) -> Iterator[Finding]:
        wanted = [(tool["function"]["name"], "its tools") for tool in self._row.get("tools", ())]
        turns = (turn for turn in self._turns if not (turn.last and self._full))
        wanted += [(text, "a call's arguments") for turn in turns for text in arguments_of(turn.message)]
        for text, what in ((self._corpus.of_text(text).text, what) for text, what in wanted):
            calls = sum(turn.text == text for turn in self._turns) if what == "its tools" else 0
            if self._segment.text.count(text) <= calls:
                yield "altered", what

    def findings(self) -> Iterator[Finding]:
        corpus, segment, match = self._corpus, self._segment, self._match
        if corpus.job.template == "plain":
            # Only tokens that owe nothing to transformers settle it, since its tokenizer may be broken.
            self.rendered = True
            tokenizer = corpus.tokenizer
            if tuple(encode(self._row, tokenizer.encode, tokenizer.eos, corpus.limit).ids) == segment.ids:
                return
            due = tuple(corpus.as_the_recipe_encodes(self._row).ids)
            # Where the end token also pads, one more of them may follow.
            compared = len(due) if tokenizer.pad == tokenizer.eos else len(due) + 1
            if match.complete and due != segment.ids[:compared]:
                yield "misrendered", ""
        rendering = corpus.rendering(match.row)
        if rendering and rendering.text in segment.text:
            self.rendered = True
            yield from list(self._of_spaces(rendering)) or self._around(rendering)
        elif not match.complete:
            yield from self._of_cut()
        else:
            yield from self._of_spaces(None)
            yield from self._of_tools()
            if rendering and not (self._full and segment.text.endswith(rendering.text[: len(segment.text)])):
                yield from self._against_template(rendering)
