"""Reads each sequence: which rows it holds, and what is wrong with its labels and special tokens."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from ..encoding import IGNORED
from .corpus import SLACK, TELLING, Corpus, Finding, Row, Turn, arguments_of, thought_of
from .row_finder import ANSWER, Match, Span
from .row_text import RowText
from .sequences import Segment, Sequence

# A token may straddle the border between a template's words and an answer.
_STRADDLE = 1
_MOST_VARIANTS, _UNMISTAKABLE = 64, 32


class RowReader(Corpus):
    unmarked_sequences = 1
    """How many sequences a padding-free batch runs together with nothing to mark their borders."""

    @cached_property
    def rendered(self) -> set[int]:
        return set()

    @cached_property
    def findings(self) -> dict[str, dict[str, None]]:
        return defaultdict(dict)

    def _of_hidden_labels(self, segment: Segment, match: Match) -> Iterator[Finding]:
        """Of what rows are not found by: reasoning, and a call's arguments."""
        if self.job.template == "plain":
            own = self.as_the_recipe_encodes(self.rows[match.row], self.job.supervise)
            pairs = list(zip(own.labels, segment.supervised, strict=False))[1:]
            if tuple(own.ids) == segment.ids and any(due != IGNORED and not on for due, on in pairs):
                yield "unsupervised_last_answers", ""
        message = self.turns[match.row][-1].message
        if not match.complete or "weight" in message:
            return
        starts = [end for role, _, end in match.spans if role != ANSWER][-1:] or [0]
        stop = None if "tool_calls" in message else match.spans[-1][1]
        for text in (self.of_text(text).text for text in (thought_of(message), *arguments_of(message))):
            at = segment.text.find(text, starts[0], stop) if len(text) > TELLING // 2 else -1
            if at >= 0 and "0" in segment.marks[at : at + len(text)]:
                yield "unsupervised_last_answers", "its reasoning, or a call's arguments"

    @staticmethod
    def _of_prompt(marks: str, row: Row) -> Iterator[Finding]:
        straddling = _STRADDLE if len(marks) > 1 else 0
        if marks.count("1") > straddling and not row.get("train_on_prompt"):
            yield "supervised_prompts", ""
        if marks.count("0") > straddling:
            yield "unsupervised_prompts", ""

    def _learns_its_lead_in(self, segment: Segment, match: Match, turn: Turn, start: int) -> bool:
        """Tells whether more is supervised before an answer than the template has the model write."""
        row = self.rows[match.row]
        if "messages" not in row or "</think>" in turn.message["content"] or row.get("train_on_prompt"):
            return False
        if segment.marks[start - 1 : start] != "1":
            return False
        first = start - self.lead_in(match.row, turn.message)
        return segment.marks[first - 1 : first] == "1"

    def _of_supervised_answer(
        self, segment: Segment, match: Match, turn: Turn, span: Span
    ) -> Iterator[Finding]:
        _, start, end = span
        if self._learns_its_lead_in(segment, match, turn, start):
            yield "supervised_lead_ins", ""
        if not turn.last:
            yield "supervised_history", turn.name
        ending = next((run for run in segment.runs if run.special is not None and run.offset == end), None)
        if ending and not ending.supervised and end - start == len(turn.text):
            yield "unsupervised_endings", ""
        elif not ending and match.complete and turn.last and not self.is_full(segment):
            yield "unterminated", ""

    def _of_labels(self, segment: Segment, match: Match) -> Iterator[Finding]:
        for number, span in zip(match.turns, match.spans, strict=True):
            role, start, end = span
            turn = self.turns[match.row][number]
            if not match.complete and end - start < TELLING:
                continue  # It may be the template's text.
            is_whole = end - start == len(turn.text)
            marks = segment.marks[start : end if is_whole else end - SLACK]
            if role != ANSWER:
                yield from self._of_prompt(marks, self.rows[match.row])
            elif "weight" in turn.message:
                if "1" in marks:
                    yield "supervised_unweighted", turn.name
            elif "0" in marks:
                yield "unsupervised_last_answers" if turn.last else "unsupervised_answers", ""
            elif "tool_calls" not in turn.message:
                yield from self._of_supervised_answer(segment, match, turn, span)

    def _of_specials(self, segment: Segment, matches: list[Match]) -> Iterator[str]:
        """Those that the rows do not spell out themselves."""
        tokenizer, spans = self.tokenizer, [span for match in matches for span in match.spans]
        outside = [
            run
            if run.special is not None and not any(start <= run.offset < end for _, start, end in spans)
            else None
            for run in segment.runs
            if run.size or run.special is not None
        ]
        if tokenizer.pad not in (tokenizer.eos, tokenizer.bos) and any(
            run and run.supervised and run.special == tokenizer.pad for run in outside
        ):
            yield "supervised_padding"
        for one, other in itertools.pairwise(outside):
            if one and other and one.special == other.special:
                starts = one.special == tokenizer.bos and (
                    tokenizer.bos not in (tokenizer.eos, tokenizer.pad) or not one.offset
                )
                joins = tokenizer.bos == tokenizer.eos and len(matches) > 1
                # Preference trainers end each side themselves, after the white space that ends a template.
                closes = self.job.task == "pairs" and other is outside[-1] and other.place > one.place + 1
                if starts or (other.supervised and not joins and not closes):
                    yield "doubled"

    def _of_tokens(self, sequence: Sequence, labels: tuple[int, ...]) -> Iterator[str]:
        tokens = [t for t in zip(sequence.ids, labels, sequence.attended, strict=True) if t[1] != IGNORED]
        # Some templates teach the end of one turn at the first token of the next.
        if any(label not in (token, self.tokenizer.eos) for token, label, _ in tokens):
            yield "misaligned"
        if not all(attended for *_, attended in tokens):
            yield "supervised_padding"
        hidden = {token for token, seen in zip(sequence.ids, sequence.attended, strict=True) if not seen}
        # A trainer may pad with any one token, and sequences_of pads with 0.
        if len(hidden - {0, self.tokenizer.eos}) > 1:
            yield "hidden_text"

    @cached_property
    def _ends(self) -> set[str]:
        long = (at for at in range(len(self.rows)) if self.limit and self.is_too_long(at, self.limit))
        return {turn.text[-TELLING:] for at in long for turn in self.turns[at][-1:]}

    def _is_an_end(self, segment: Segment) -> bool:
        """Of a row that was cut from the left."""
        tail = segment.text[-8 * TELLING :]
        return self.is_full(segment) and any(tail[at : at + TELLING] in self._ends for at in range(len(tail)))

    def _of_row(self, segment: Segment, match: Match, *, labelled: bool) -> list[Finding]:
        """Of rows with the same turns, it may be any."""
        variants, first = self.variants[match.row], None
        for own in (replace(match, row=row) for row in variants if len(variants) <= _MOST_VARIANTS):
            text, found = RowText(self, segment, own), list(self._of_labels(segment, own)) if labelled else []
            if labelled and not any(
                kind.startswith("unsupervised_") and "prompt" not in kind for kind, _ in found
            ):
                found += self._of_hidden_labels(segment, own)
            found = [*text.findings(), *found]
            self.rendered.update([match.row] * text.rendered)
            # These three are found in healthy rows too, and the judge knows whether they are meant.
            faults = [kind for kind, _ in found if not kind.endswith(("_prompts", "_history", "_lead_ins"))]
            first = min(first or (len(faults), found), (len(faults), found), key=lambda one: one[0])
        return first[1] if first else []

    def _of_segment(self, segment: Segment, *, labelled: bool) -> Iterator[str]:
        matches = self.matches(segment)
        if not matches and not self._is_an_end(segment):
            yield "unrecognised"
        elif labelled and not any(segment.supervised[1:]):
            yield "unsupervised"
        joined = self.unmarked_sequences if len(matches) > 1 else 1
        if self.job.head == "seq2seq":
            joined *= 2  # The encoder and the decoder each have the limit.
        if self.limit and len(segment.ids) > joined * (self.limit + 1):
            yield "overlong"
        if matches and all(match.complete and match.known for match in matches):
            renderings = (self.rendering(match.row) for match in matches if len(matches) == 1)
            if not any(rendering and rendering.text == segment.text for rendering in renderings):
                yield from self._of_specials(segment, matches)

    def _name(self, row: int) -> str:
        paired = self.job.task == "pairs"
        return f"row {row // 2 + 1}, {('chosen', 'rejected')[row % 2]}" if paired else f"row {row + 1}"

    def note(self, kind: str, place: str) -> None:
        self.findings[kind][place] = None

    def read(self, sequence: Sequence, place: str | None) -> list[Match]:
        """Without a place it may be of other data, and only unmistakable rows are looked at."""
        labelled, found = sequence.labels is not None, []
        for kind in self._of_tokens(sequence, sequence.labels) if sequence.labels and place else ():
            self.note(kind, str(place))
        for segment in self.segments(sequence):
            matches = [
                match
                for match in self.matches(segment)
                if place or match.complete or (self.is_full(segment) and match.length >= _UNMISTAKABLE)
            ]
            if not matches and self._is_an_end(segment):
                found.append(Match(0, [], False, 1, known=False))
            alone = self._name(matches[0].row) if len(matches) == 1 and matches[0].known else place
            for kind in self._of_segment(segment, labelled=labelled) if place else ():
                self.note(kind, str(alone))
            for match in (match for match in matches if match.known):
                for kind, what in self._of_row(segment, match, labelled=labelled):
                    self.note(kind, self._name(match.row) + (f" ({what})" if what else ""))
            found += matches
        return found
