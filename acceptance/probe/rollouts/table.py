"""All ranks' rollouts by round and group, and what is wrong with how they reached the model.

Every rank builds the same table, since a group may span ranks.
"""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..blame import NotUnderstoodError
from ..encoding import IGNORED
from ..objectives import PolicyLoss, Sampler
from ..observers.sampling import Moment
from ..replaying.passes import Passes
from ..subject.batch import Batch
from ..subject.tokenizer import Tokenizer
from . import sampled
from .from_elsewhere import read_off
from .prompts import Prompts
from .rewards import add_rewards, ensure_reward_is_known
from .rollout import Rollout, Sequence, Tokens, Use

Group = list[Rollout]


def _other_end_tokens(folder: str) -> set[int]:
    ends: set[int] = set()
    for path in (Path(folder, "config.json"), Path(folder, "generation_config.json")):
        stated = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
        ends.update(stated if isinstance(stated, list) else [stated] if stated else [])
    return ends


def _sequences_of(batch: Batch, moment: Moment, prompts: Prompts) -> Iterator[Sequence]:
    learnt = batch.learnt
    if learnt is not None and batch.labels is not None:
        learnt = learnt & (batch.targets != IGNORED)
    for row, ids in enumerate(batch.ids.tolist()):
        attended = [True] * len(ids) if batch.mask is None else (batch.mask[row] != 0).tolist()
        # Position ids also start again after left padding.
        borders = [at for at in batch.row_starts[row].nonzero().flatten().tolist() if attended[at - 1]]
        for first, stop in itertools.pairwise([0, *borders, len(ids)]):
            tokens = prompts.without_padding(tuple(ids[first:stop]))
            start = stop - len(tokens)
            flags = () if learnt is None else tuple(learnt[row, start:stop].tolist())
            if tokens:
                yield Sequence(moment, row, start, tokens, tuple(attended[start:stop]), flags)


class Table:
    def __init__(self, passes: Passes, sampler: Sampler, loss: PolicyLoss) -> None:
        passes.architecture.ensure_planned_head()
        self._passes = passes
        self._sampler = sampler
        self._loss = loss
        self.prompts = Prompts(passes.job, Tokenizer(passes.job.model, passes.job.args))
        self.findings: dict[str, dict[str, None]] = defaultdict(dict)
        """Each kind of wire.ROLLOUT_FINDINGS that was found, with its places."""
        self.uses: dict[int, list[Use]] = defaultdict(list)
        """By the id of each of this rank's micro-batches."""
        self.rounds: dict[Moment, list[Rollout]] = defaultdict(list)
        self.groups: dict[Moment, list[Group]] = {}
        """Of the rounds whose groups are all known."""
        self.spoilt_steps: set[int] = set()
        """Those with a sequence that is no rollout."""
        self.saw_sampling = False
        self._read_batches()
        for moment in self.rounds:
            self._form_groups(moment)
        self._look_at_lengths()
        self._look_at_repeats()

    def note(self, kind: str, place: str) -> None:
        self.findings[kind][place] = None

    def name_of(self, prompt: Tokens) -> str:
        row = self.prompts.row_of(prompt)
        return "a prompt" if row is None else f"row {row + 1}"

    def is_masked(self, rollout: Rollout) -> bool:
        """Trainers take a last token that is padding for an end."""
        is_truncated = not rollout.has_ended and rollout.completion[-1:] != (self.prompts.tokenizer.pad,)
        return self._loss.masks_truncated and is_truncated

    def add_rewards(self) -> None:
        ensure_reward_is_known(self._passes)
        for moment in self.groups:
            add_rewards(self._passes, self.rounds[moment], self.prompts, self._loss.reward_weights)

    def _read_batches(self) -> None:
        passes = self._passes
        moments = [(step.number, at) for step in passes.training.steps for at in range(len(step.batch_sizes))]
        batches = dict(zip(moments, passes.training.seen, strict=True))
        own = [one for moment, batch in batches.items() for one in _sequences_of(batch, moment, self.prompts)]
        of_ranks = [(one, rank) for rank, some in enumerate(passes.peers.gather(own)) for one in some]
        of_ranks.sort(key=lambda entry: entry[0].moment)
        found = self._rollouts_of([sequence for sequence, _ in of_ranks])
        for (sequence, rank), rollout in zip(of_ranks, found, strict=True):
            place = f"step {sequence.moment[0]}, micro-batch {sequence.moment[1] + 1}"
            if rollout is None:
                self.spoilt_steps.add(sequence.moment[0])
            if rank != passes.job.rank:
                continue
            if rollout is None:
                self.note("not_sampled", place)
                continue
            batch = batches[sequence.moment]
            first = sequence.start + len(rollout.prompt) - 1
            self.uses[id(batch)].append(
                Use(rollout, sequence.row, slice(first, first + len(rollout.completion)))
            )
            for kind in self._faults_in(batch, sequence, rollout):
                self.note(kind, place)

    def _rollouts_of(self, sequences: list[Sequence]) -> list[Rollout | None]:
        job = self._passes.job
        ends = _other_end_tokens(job.model)
        stops = sampled.end_tokens(self._passes.training.generations, self.prompts.tokenizer, ends)
        own = [
            rollout
            for number, generation in enumerate(self._passes.training.generations)
            for rollout in sampled.rollouts_of(generation, (job.rank, number), self.prompts, stops)
        ]
        drawn = [rollout for some in self._passes.peers.gather(own) for rollout in some]
        if sampled.has_several_turns(drawn):
            raise NotUnderstoodError(
                "The sampler went on from its own completions, as after a tool call, and only single turns "
                "are followed. Set 'objective: custom'."
            )
        found = [self._find(sequence, drawn) for sequence in sequences]
        # A job may also sample to evaluate, or to log, while its rollouts come from elsewhere.
        first_rows = {
            self.prompts.row_of(one.tokens) for one in sequences if one.moment == sequences[0].moment
        }
        early = {self.prompts.row_of(one.prompt) for one in drawn if one.round <= sequences[0].moment}
        self.saw_sampling = any(found) or first_rows <= early
        if self.saw_sampling:
            trained = {rollout.generation for rollout in found if rollout}
            rollouts = [rollout for rollout in drawn if rollout.generation in trained]
        else:
            found = read_off(sequences, self.prompts, self._sampler, ends)
            rollouts = list(dict.fromkeys(filter(None, found)))
        for rollout in sorted(rollouts, key=lambda rollout: rollout.round):
            self.rounds[rollout.round].append(rollout)
        return found

    def _find(self, sequence: Sequence, drawn: list[Rollout]) -> Rollout | None:
        rollout = sampled.find(sequence, drawn, self.prompts.tokenizer.pad)
        if rollout:
            rollout.trained_in.append(sequence.moment[0])
        return rollout

    def _faults_in(self, batch: Batch, sequence: Sequence, rollout: Rollout) -> Iterator[str]:
        start = len(rollout.prompt)
        last = start + len(rollout.completion) - 1
        if any(sequence.learnt[: start - 1]):
            yield "learnt_prompts"
        if any(sequence.learnt[last:]):
            yield "learnt_beyond_the_end"
        if self.is_masked(rollout) and any(sequence.learnt):
            yield "learnt_truncated"
        pad = self.prompts.tokenizer.pad
        needed = start if self.is_masked(rollout) else last
        given = zip(sequence.tokens[:needed], sequence.attended, strict=False)
        if any(token != pad and not is_attended for token, is_attended in given):
            yield "hidden_text"
        if batch.mask is not None and not batch.row_starts.any():
            is_padding = batch.ids[sequence.row, : sequence.start] == pad
            # One such token may be a template's start.
            if (is_padding & (batch.mask[sequence.row, : sequence.start] != 0)).sum() > 1:
                yield "attended_padding"

    def _look_at_prompt(self, prompt: Tokens, place: str) -> None:
        row = self.prompts.row_of(prompt)
        if row is not None:
            if self.prompts.is_misrendered(prompt, row):
                self.note("misrendered", place)
        elif self.prompts.rows:
            if len(prompt) >= (self._sampler.max_prompt_length or float("inf")):
                raise NotUnderstoodError("A prompt was cut, so its row is not known. Raise its length limit.")
            self.note("unrecognised", place)

    def _is_cut_short(self, moment: Moment) -> bool:
        """Whether training ended before all of the round's completions had reached the model."""
        if self.saw_sampling or moment != max(self.rounds) or not self._sampler.batches_per_round:
            return False
        steps = (step for step in self._passes.training.steps if step.number >= moment[0])
        return sum(len(step.batch_sizes) for step in steps) - moment[1] < self._sampler.batches_per_round

    def _form_groups(self, moment: Moment) -> None:
        if self._is_cut_short(moment):
            return
        by_prompt: dict[Tokens, Group] = defaultdict(list)
        for rollout in self.rounds[moment]:
            by_prompt[rollout.prompt].append(rollout)
        size = self._sampler.group_size or max(min(map(len, by_prompt.values())), 2)
        groups = []
        for prompt, rollouts in by_prompt.items():
            place = f"{self.name_of(prompt)} at step {moment[0]}"
            self._look_at_prompt(prompt, place)
            if len(rollouts) % size:
                self.note("wrong_groups", f"{place} has {len(rollouts)}, not {size}")
            elif (
                len(rollouts) == size or self.saw_sampling
            ):  # Only the sampler's order tells two groups apart.
                groups += [rollouts[at : at + size] for at in range(0, len(rollouts), size)]
        if sum(map(len, groups)) == len(self.rounds[moment]):
            self.groups[moment] = groups

    def _look_at_lengths(self) -> None:
        limit = self._sampler.max_completion_length
        if not limit or self._sampler.is_altered:
            return
        for rollout in itertools.chain(*self.rounds.values()):
            length = len(rollout.completion) + rollout.padding_removed
            # Nothing shows that the sampler's last row has stopped, but for a special token.
            has_ended = rollout.has_ended or any(
                map(self.prompts.tokenizer.is_special, rollout.completion[-1:])
            )
            if length > limit or (self.saw_sampling and length < limit and not has_ended):
                self.note("wrong_lengths", f"{length} tokens at step {rollout.round[0]}, not {limit}")

    def _look_at_repeats(self) -> None:
        """A loop may leave out a whole group that has nothing to teach."""
        due = self._sampler.iterations or 0
        for moment, groups in self.groups.items() if due else ():
            is_over = moment != max(self.rounds)
            for group in groups:
                times = [len(rollout.trained_in) for rollout in group]
                wrong = [count for count in times if count > due or (is_over and any(times) and count < due)]
                if wrong:
                    place = f"{self.name_of(group[0].prompt)} at step {moment[0]}"
                    self.note("wrong_repeats", f"{place}: {wrong[0]} time(s), not {due}")

    def look_at_first_epoch(self) -> None:
        """For a trainer that goes through its prompts in epochs. It may drop a last, short round."""
        prompts = self.prompts
        seen: Counter[int] = Counter()
        for moment in self.rounds:
            rows = [prompts.row_of(group[0].prompt) for group in self.groups.get(moment, ())]
            if not rows or seen.total() + len(rows) > len(prompts.rows):
                return
            for row in rows:
                if row is None:
                    return
                seen[row] += 1
                if seen[row] > 1 and seen[row] > prompts.copies_of(row):
                    self.note("repeated_prompts", f"row {row + 1} at step {moment[0]}")
