"""Reads each sequence: which rows it holds, and what is wrong with its labels and special tokens."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from ..encoding import IGNORED
from .corpus import SLACK, Corpus, Finding, Row, Turn, arguments_of, thought_of
from .row_text import RowText
from .sequences import Run, Segment, Sequence
from .turns import ANSWER, TELLING, Match, Span

# A token may straddle the border between a template's text and an answer.
_STRADDLE = 1
_MOST_VARIANTS = 64
_UNMISTAKABLE = 32
_MAY_BE_MEANT = ("_prompts", "_history", "_lead_ins")
"""Healthy rows have findings of these kinds too, and the judge knows whether they are meant."""


def _fault_count(findings: list[Finding]) -> int:
    return sum(not kind.endswith(_MAY_BE_MEANT) for kind, _ in findings)


class RowReader(Corpus):
    unmarked_sequences = 1
    """How many sequences a padding-free batch runs together with nothing to mark their borders."""

    @cached_property
    def rendered(self) -> set[int]:
        return set()

    @cached_property
    def findings(self) -> dict[str, dict[str, None]]:
        return defaultdict(dict)

    def _drops_labels_of_the_recipe(self, segment: Segment, row: int) -> bool:
        due = self.as_the_recipe_encodes(self.rows[row], self.job.supervise)
        if tuple(due.ids) != segment.ids:
            return False
        labels = zip(due.labels[1:], segment.supervised[1:], strict=False)
        return any(label != IGNORED and not is_supervised for label, is_supervised in labels)

    def _of_hidden_labels(self, segment: Segment, match: Match) -> Iterator[Finding]:
        """Looks at the labels of what rows are not found by: reasoning, and a call's arguments."""
        if self.job.template == "plain" and self._drops_labels_of_the_recipe(segment, match.row):
            yield "unsupervised_last_answers", ""
        message = self.turns[match.row][-1].message
        if not match.complete or "weight" in message:
            return
        start = max((span.end for span in match.spans if span.role != ANSWER), default=0)
        stop = None if "tool_calls" in message else match.spans[-1].start
        for part in (thought_of(message), *arguments_of(message)):
            text = self.of_text(part).text
            at = segment.text.find(text, start, stop) if len(text) > TELLING // 2 else -1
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

    def _is_doubled(self, first: Run, second: Run, *, is_packed: bool, is_last: bool) -> bool:
        """Judges two special tokens that follow each other."""
        tokenizer = self.tokenizer
        if first.special != second.special:
            return False
        has_one_use = tokenizer.bos not in (tokenizer.eos, tokenizer.pad)
        if first.special == tokenizer.bos and (has_one_use or first.offset == 0):
            return True
        joins_rows = is_packed and tokenizer.bos == tokenizer.eos
        # Preference trainers end each side themselves, after the white space that ends a template.
        closes_a_side = self.job.task in ("pairs", "kto") and is_last and second.place > first.place + 1
        return second.supervised and not joins_rows and not closes_a_side

    def _of_specials(self, segment: Segment, matches: list[Match]) -> Iterator[str]:
        """Looks at the special tokens that the rows do not spell out themselves."""
        spans = [span for match in matches for span in match.spans]

        def is_added(run: Run) -> bool:
            return run.special is not None and not any(span.start <= run.offset < span.end for span in spans)

        runs = [run for run in segment.runs if run.size or run.special is not None]
        pad = self.tokenizer.pad
        only_pads = pad not in (self.tokenizer.eos, self.tokenizer.bos)
        if only_pads and any(run.special == pad and run.supervised and is_added(run) for run in runs):
            yield "supervised_padding"
        for first, second in itertools.pairwise(runs):
            if not (is_added(first) and is_added(second)):
                continue
            if self._is_doubled(first, second, is_packed=len(matches) > 1, is_last=second is runs[-1]):
                yield "doubled"

    def _of_tokens(self, sequence: Sequence, labels: tuple[int, ...]) -> Iterator[str]:
        supervised = [place for place, label in enumerate(labels) if label != IGNORED]
        # Some templates teach the end of one turn at the first token of the next.
        if any(labels[place] not in (sequence.ids[place], self.tokenizer.eos) for place in supervised):
            yield "misaligned"
        if not all(sequence.attended[place] for place in supervised):
            yield "supervised_padding"
        hidden = {token for token, seen in zip(sequence.ids, sequence.attended, strict=True) if not seen}
        # A trainer may pad with any one token, and sequences_of pads with 0.
        # For a batch of text, it may add an image that the mask hides.
        if (
            len(
                {token for token in hidden if not self.decoder.may_come_with_an_image(token)}
                - {0, self.tokenizer.eos}
            )
            > 1
        ):
            yield "hidden_text"

    @cached_property
    def _ends(self) -> set[str]:
        long = (at for at in range(len(self.rows)) if self.limit and self.is_too_long(at, self.limit))
        return {turn.text[-TELLING:] for at in long for turn in self.turns[at][-1:]}

    def _is_an_end(self, segment: Segment) -> bool:
        """Tells whether it is what is left of a row that was cut from the left."""
        tail = segment.text[-8 * TELLING :]
        return self.is_full(segment) and any(tail[at : at + TELLING] in self._ends for at in range(len(tail)))

    def _of_variant(self, segment: Segment, match: Match, *, labelled: bool) -> list[Finding]:
        text = RowText(self, segment, match)
        findings = list(text.findings())
        if text.rendered:
            self.rendered.add(min(self.variants[match.row]))
        if not labelled:
            return findings
        findings += self._of_labels(segment, match)
        if not any(kind.startswith("unsupervised_") and "prompt" not in kind for kind, _ in findings):
            findings += self._of_hidden_labels(segment, match)
        return findings

    def _of_row(self, segment: Segment, match: Match, *, labelled: bool) -> list[Finding]:
        """Of rows with the same turns, the sequence may be any, so the one that fits best counts."""
        variants = self.variants[match.row]
        if len(variants) > _MOST_VARIANTS:
            return []
        of_each = [self._of_variant(segment, replace(match, row=row), labelled=labelled) for row in variants]
        return min(of_each, key=_fault_count)

    def _of_segment(self, segment: Segment, *, labelled: bool) -> Iterator[str]:
        matches = self.matches(segment)
        if not matches and not self._is_an_end(segment):
            yield "unrecognised"
        elif labelled and not any(segment.supervised[1:]):
            yield "unsupervised"
        joined = self.unmarked_sequences if len(matches) > 1 else 1
        if self.job.head == "seq2seq":
            joined *= 2  # The encoder and the decoder each have the limit.
        if self.limit and segment.length > joined * (self.limit + 1):
            yield "overlong"
        if matches and all(match.complete and match.known for match in matches):
            rendering = self.rendering(matches[0].row) if len(matches) == 1 else None
            if rendering is None or rendering.text != segment.text:
                yield from self._of_specials(segment, matches)

    def _name(self, row: int) -> str:
        paired = self.job.task == "pairs"
        return f"row {row // 2 + 1}, {('chosen', 'rejected')[row % 2]}" if paired else f"row {row + 1}"

    def note(self, kind: str, place: str) -> None:
        self.findings[kind][place] = None

    def _is_unmistakable(self, segment: Segment, match: Match) -> bool:
        return match.complete or (self.is_full(segment) and match.length >= _UNMISTAKABLE)

    def _read_segment(self, segment: Segment, place: str | None, *, labelled: bool) -> list[Match]:
        matches = self.matches(segment)
        if place is None:
            matches = [match for match in matches if self._is_unmistakable(segment, match)]
        else:
            is_one_row = len(matches) == 1 and matches[0].known
            for kind in self._of_segment(segment, labelled=labelled):
                self.note(kind, self._name(matches[0].row) if is_one_row else place)
        if not matches and self._is_an_end(segment):
            return [Match(row=0, spans=[], complete=False, alike=1, known=False)]
        for match in matches:
            if match.known:
                name = self._name(match.row)
                for kind, what in self._of_row(segment, match, labelled=labelled):
                    self.note(kind, f"{name} ({what})" if what else name)
        return matches

    def read(self, sequence: Sequence, place: str | None) -> list[Match]:
        """Without a place it may be of other data, and only unmistakable rows are looked at."""
        if sequence.labels and place:
            for kind in self._of_tokens(sequence, sequence.labels):
                self.note(kind, place)
        found = []
        for segment in self.segments(sequence):
            found += self._read_segment(segment, place, labelled=sequence.labels is not None)
        return found
