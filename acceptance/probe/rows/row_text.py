"""Holds a sequence's text against its row, and against the template's rendering of that."""

import re
import unicodedata
from collections.abc import Iterator

from ..encoding import encode
from .corpus import SLACK, Corpus, Finding, arguments_of, pieces_of, thought_of
from .sequences import Segment
from .turns import ANSWER, TELLING, Match

_SHORT_END = 5


def _without_specials(
    segment: Segment, start: int = 0, stop: int | None = None, *, only_supervised: bool = False
) -> str:
    stop = len(segment.text) if stop is None else stop
    return "".join(
        segment.text[max(run.offset, start) : min(run.offset + run.size, stop)]
        for run in segment.runs
        if run.special is None and (run.supervised or not only_supervised)
    )


def _has_special_at(segment: Segment, offset: int) -> bool:
    return any(run.special is not None and run.offset == offset for run in segment.runs)


class RowText:
    def __init__(self, corpus: Corpus, segment: Segment, match: Match) -> None:
        self._corpus = corpus
        self._segment = segment
        self._match = match
        self._row = corpus.rows[match.row]
        self._turns = corpus.turns[match.row]
        self._spans = dict(zip(match.turns, match.spans, strict=True))
        """By the number of the turn, for those that were found."""
        self._template_is_certain = corpus.job.template in ("chat", "exported")
        self._is_full = corpus.is_full(segment)
        self.rendered = False
        """Whether it was compared with a rendering."""

    def _against_template(self, rendering: Segment) -> Iterator[Finding]:
        """The row is whole, but does not stand as the template renders it."""
        if self._template_is_certain:
            self.rendered = True
            yield "misrendered", ""
            return
        last_turn = self._turns[-1].text
        if last_turn not in rendering.text:
            return
        stop = rendering.text.rfind(last_turn) + len(last_turn)
        due = _without_specials(rendering, 0, stop)
        if len(due) <= self._match.length or due not in _without_specials(self._segment):
            return  # The trainer has a template of its own.
        self.rendered = True
        # A trainer may end the last answer with another token than the template's.
        is_ended = self._is_full or _has_special_at(self._segment, self._match.spans[-1].end)
        lacks_its_end = _has_special_at(rendering, stop) and not is_ended
        if lacks_its_end or rendering.text[:stop] not in self._segment.text:
            yield "misrendered", "its special tokens"

    def _found_of(self, number: int) -> int:
        """Returns how many characters of a turn's start were found."""
        return self._spans[number].size if number in self._spans else 0

    def _supervised_after_the_row(self) -> str:
        return _without_specials(self._segment, self._match.spans[-1].end, only_supervised=True)

    def _has_another_answer(self, number: int) -> bool:
        """What a cut leaves of an answer is its start. Here another text is learnt, to its end."""
        segment = self._segment
        turn = self._turns[number]
        if turn.role != ANSWER or thought_of(turn.message) or "tool_calls" in turn.message:
            return False
        prompts = (span for span in self._match.spans if span.role != ANSWER)
        if any("1" in segment.marks[span.start : span.end] for span in prompts):
            return False
        learnt = self._supervised_after_the_row()
        rest = turn.text[self._found_of(number) :]
        if not learnt or any(learnt.endswith(rest[:size]) for size in range(1, TELLING)):
            return False
        return any(run.special is not None and run.supervised for run in segment.runs[-2:])

    def _has_its_end(self, number: int) -> bool:
        text = self._turns[number].text
        missing = len(text) - self._found_of(number)
        if missing > TELLING:
            return text[-TELLING:] in self._segment.text
        if missing < _SHORT_END or number not in self._spans or number + 1 not in self._spans:
            return False
        before_the_next = self._segment.text[self._spans[number].end : self._spans[number + 1].start]
        return text[-_SHORT_END:] in before_the_next

    def _start_of(self, number: int) -> int:
        if number in self._spans:
            return self._spans[number].start
        return self._spans[number - 1].end if number - 1 in self._spans else 0

    def _is_no_cut(self, number: int) -> bool:
        """Tells whether a turn differs in a way that no limit explains, however long the row is.

        A cut only takes text away. Here other text stands in the turn's place.
        """
        text = self._turns[number].text
        found = self._found_of(number)
        has_its_start = number in self._spans
        if len(text) > found + TELLING:
            start = self._start_of(number)
            ending = self._segment.text.find(text[-TELLING:], start)
            if ending >= 0:
                is_as_long = ending + TELLING - start >= len(text) - SLACK
                return is_as_long and (has_its_start or number > 0)
        if number < self._match.turns[-1] or self._turns[number].role != ANSWER:
            return False
        learnt = self._supervised_after_the_row().rstrip("\ufffd")
        if len(learnt) < _SHORT_END or learnt[-_SHORT_END:] in text:
            return False
        if self._has_another_answer(number):
            return True
        # Where prompts are learnt too, so is the template's text.
        rendering = self._corpus.rendering(self._match.row)
        if rendering and learnt[-_SHORT_END:] in _without_specials(rendering):
            return False
        is_as_long = len(learnt) + found >= len(text) - SLACK
        return is_as_long and (has_its_start or len(text) > 2 * TELLING)

    def _is_altered(self, number: int, *, is_first_lacking: bool) -> bool:
        """What a limit leaves is the first turns, and the start of a turn."""
        last_found = self._match.turns[-1]
        if number < last_found and number not in self._spans:
            return True
        if self._has_its_end(number):
            return True
        return number >= last_found and is_first_lacking and self._has_another_answer(number)

    def _may_be_at_an_unknown_limit(self) -> bool:
        corpus = self._corpus
        if corpus.limit or self._segment.length < corpus.longest:
            return False
        return corpus.is_too_long(self._match.row, corpus.longest + 2 * TELLING)

    def _of_cut(self) -> Iterator[Finding]:
        limit = self._corpus.limit
        if limit and (self._is_full or self._corpus.is_too_long(self._match.row, limit)):
            return
        turns = self._turns
        lacking = [number for number, turn in enumerate(turns) if self._found_of(number) != len(turn.text)]
        if not lacking:
            return
        first = lacking[0]
        altered = [number for number in lacking if self._is_altered(number, is_first_lacking=number == first)]
        if self._is_no_cut(first):
            yield "altered", turns[first].name
        elif altered and not self._may_be_at_an_unknown_limit():
            yield "altered", turns[altered[0]].name
        else:
            yield "truncated", turns[first].name

    def _with_spaces(self, segment: Segment) -> str:
        return unicodedata.normalize("NFKC", self._corpus.tokenizer.decode(list(segment.ids)))

    def _of_spaces(self, rendering: Segment | None) -> Iterator[Finding]:
        """A template may trim a turn, or change it. What it does is not the trainer's doing."""
        # A tagger is given a row's words apart, and those have no white space of their own.
        if "tokens" in self._row or self._corpus.job.head in ("token-classification", "classification"):
            return
        fed = self._with_spaces(self._segment)
        rendered = self._with_spaces(rendering) if rendering else ""
        for turn in self._turns:
            if "tool_calls" in turn.message:
                continue
            alone = self._corpus.of_text(next(pieces_of(turn.message)))
            if any(run.special is not None for run in alone.runs):
                continue
            text = self._with_spaces(alone).strip()
            template_keeps_it = not rendered or text in rendered
            if template_keeps_it and text not in fed:
                yield "altered", f"the white space of {turn.name}"

    def _with_line_breaks(self, segment: Segment) -> str:
        """Other white space is left out, since some tokenizers put a space before each piece they get."""
        return re.sub(r"[^\S\n]", "", self._with_spaces(segment))

    def _around(self, rendering: Segment) -> Iterator[Finding]:
        """The rendering stands in the sequence, and nothing else should."""
        segment = self._segment
        is_certain = self._template_is_certain
        if not (is_certain or any(run.special is not None for run in rendering.runs)):
            return
        if self._with_line_breaks(rendering).strip() not in self._with_line_breaks(segment):
            yield "misrendered", "its line breaks"
        if self._is_full or len(self._corpus.matches(segment)) != 1:
            return
        start = segment.text.index(rendering.text)
        after = _without_specials(segment, start + len(rendering.text), only_supervised=not is_certain)
        if after or (is_certain and _without_specials(segment, 0, start)):
            yield "altered", "other text stands beside it"

    def _of_tools(self) -> Iterator[Finding]:
        for tool in self._row.get("tools", ()):
            name = self._corpus.of_text(tool["function"]["name"]).text
            calls = sum(turn.text == name for turn in self._turns)
            if self._segment.text.count(name) <= calls:
                yield "altered", "its tools"
        for turn in self._turns:
            if turn.last and self._is_full:
                continue
            for argument in arguments_of(turn.message):
                if self._corpus.of_text(argument).text not in self._segment.text:
                    yield "altered", "a call's arguments"

    def _is_encoded_exactly(self) -> bool:
        """Only tokens that owe nothing to the candidate settle it, since its tokenizer may be broken."""
        tokenizer = self._corpus.tokenizer
        encoded = encode(self._row, tokenizer.encode, tokenizer.eos, self._corpus.limit)
        return self._corpus.decoder.of_tokens(encoded.ids).ids == self._segment.ids

    def _differs_from_the_recipe(self) -> bool:
        tokenizer = self._corpus.tokenizer
        due = self._corpus.decoder.of_tokens(self._corpus.as_the_recipe_encodes(self._row).ids).ids
        # Where the end token also pads, one more of them may follow.
        compared = len(due) if tokenizer.pad == tokenizer.eos else len(due) + 1
        return due != self._segment.ids[:compared]

    def findings(self) -> Iterator[Finding]:
        text = self._segment.text
        if self._corpus.job.template == "plain":
            self.rendered = True
            if self._is_encoded_exactly():
                return
            if self._match.complete and self._differs_from_the_recipe():
                yield "misrendered", ""
        rendering = self._corpus.rendering(self._match.row)
        if rendering and rendering.text in text:
            self.rendered = True
            yield from list(self._of_spaces(rendering)) or self._around(rendering)
        elif not self._match.complete:
            yield from self._of_cut()
        else:
            yield from self._of_spaces(None)
            yield from self._of_tools()
            if rendering and not (self._is_full and text.endswith(rendering.text[: len(text)])):
                yield from self._against_template(rendering)
