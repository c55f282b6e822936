"""The launches that one case needs, in order."""

import itertools
import json
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from acceptance.checks.applicability import applies, wanted
from acceptance.checks.catalog import DECLARED
from acceptance.checks.judge import judge_case
from acceptance.checks.launches import launch_problem
from acceptance.checks.resume import first_saver, needs_control, why_not_resumed
from acceptance.contracts.evidence import Phase
from acceptance.contracts.plan import (
    INTERRUPT,
    LAYERS,
    OVERFIT,
    RELOAD,
    REPEAT,
    RESUMES,
    SERVE,
    TRAIN,
    UNCACHED,
    resume_stops,
)
from acceptance.pipeline.jobs import Jobs
from acceptance.pipeline.workspace import PROBE_PACKAGE
from acceptance.planning.builtin_data import as_pairs
from acceptance.planning.case_rows import in_form_of
from acceptance.planning.row_forms import Row, texts_of
from acceptance.probe.job import IMPORTS

_TRACE = "trace"
"""Any run may come to be compared with another."""
# Enough text for a token of any usual tokenizer, on average.
_CHARACTERS_PER_TOKEN = 8
# oneDNN and torch's wrapper of it keep up to 1,024 CPU kernels, one for each shape. A mixture of experts
# meets new shapes at every step, so while those caches fill, they look like a leak.
_NO_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}


class CaseRun(Jobs):
    _trained: Phase | None = None

    def _stop(self, phase: str, step: int, **start: Any) -> bool:
        """Whether the launch got its SIGTERM, and left a checkpoint to resume."""
        record = self.launch(phase, save_step=step, stop=True, analyses=[], **start).launch
        return bool(record and record.ending == "interrupted" and not record.checkpoint_problem)

    def _interrupt_and_resume(self, train: Phase) -> None:
        first = train.ranks[0]
        stops = resume_stops(
            len(first.steps), first.trainer.epochs if first.trainer else self.expected.epochs
        )
        if not stops or (first_saver(train, stops) == INTERRUPT and not self._stop(INTERRUPT, stops[0])):
            return
        savers = (first_saver(train, stops), *RESUMES)
        for saver, phase, step, stop in zip(savers, RESUMES, stops, (*stops[1:], None), strict=False):
            start: dict[str, Any] = {
                "resume_step": step,
                "resume_from": str(self.folder / f"saved/{saver}/checkpoint-{step}"),
            }
            if not stop:
                self.launch(phase, analyses=list({"final_distance"} & set(wanted(self.plan, TRAIN))), **start)
            elif not self._stop(phase, stop, **start):
                break
        if needs_control(self._journal.facts_of(self.plan)):
            self._stop(INTERRUPT, stops[0])

    def _overfit(self) -> None:
        """Every step sees the same rows: the shortest ones, as many as one micro-batch on each rank holds."""
        overfit = self.planned.case.overfit
        if overfit is None:
            return
        shortest = sorted(self.planned.rows, key=lambda row: sum(map(len, texts_of(row))))
        rows = [
            {key: value for key, value in row.items() if key != "train_on_prompt"}
            for row in itertools.islice(itertools.cycle(shortest), self.planned.global_batch)
        ]
        self.launch(
            OVERFIT,
            args=self.planned.for_overfit(overfit),
            data=self.data("overfit", rows),
            freeze=overfit.freeze,
        )

    def _long_rows(self, length: int, count: int) -> list[Row]:
        """The case's own answers, run together. The recipe cuts each row to `length` tokens."""
        answers = itertools.cycle(texts_of(row)[-1] for row in self.planned.rows)
        rows = []
        for number in range(count):
            parts, size = [], 0
            while size < length * _CHARACTERS_PER_TOKEN:
                parts.append(next(answers))
                size += len(parts[-1]) + 1
            turns = (("user", f"Text {number}"), ("assistant", " ".join(parts)))
            chat = {"messages": [{"role": role, "content": text} for role, text in turns]}
            text = " ".join(parts)
            words = text.split()
            classes = {"label": 0, "tokens": words, "labels": [0] * len(words)}
            plain = {"text": text} | {key: one for key, one in classes.items() if key in self.planned.rows[0]}
            rows.append(plain if self.plan.data.text else chat)
        if not self.planned.has_pairs:
            return in_form_of(self.planned.case, rows)
        other = [{"role": "assistant", "content": " ".join(reversed(parts))}]
        return [pair | {"rejected": other} for pair in as_pairs(rows)]

    @property
    def _save_step(self) -> int | None:
        """The main launch saves a checkpoint too: saving must not disturb the training that follows."""
        depth = self.plan.settings.depth
        is_due = depth == "full" or (depth != "smoke" and self.expected.offers_resume)
        return 1 if self.expected.checkpoints and is_due else None

    def repeat(self) -> None:
        self.launch(REPEAT, save_step=self._save_step, analyses=[_TRACE])

    def train(self) -> bool:
        """Whether there is a training run to build on."""
        train = self.launch(
            TRAIN,
            save_step=self._save_step,
            hands_over=bool(self._save_step and wanted(self.plan, INTERRUPT)),
            analyses=[*wanted(self.plan, TRAIN), _TRACE],
        )
        if not launch_problem(train) and 0 in train.ranks and train.ranks[0].steps:
            self._trained = train
        return self._trained is not None

    def awaiting_layers(self) -> AbstractContextManager[None]:
        """Within the block, torch is imported for that launch while the case still trains."""
        if not applies("model.layers", self.plan):
            return nullcontext()
        (folder := self.folder / "listings").mkdir()
        entry = {"module": f"{PROBE_PACKAGE}.reference.layers", "read": {}}
        (folder / f"rank-0.{IMPORTS}").write_text(json.dumps(entry), encoding="utf-8")
        return self.forking(LAYERS, folder)

    def rebuild_layers(self) -> None:
        """It takes no GPU. On one machine it can run beside the other launches, and outlast the lease."""
        if self._trained and all(facts.layers_recorded for facts in self._trained.ranks.values()):
            self.launch(LAYERS)

    def reload(self) -> None:
        if self._trained and self._trained.ranks[0].logits_kept:
            self.launch(RELOAD)

    @property
    def _resumes(self) -> bool:
        if not (self._trained and wanted(self.plan, INTERRUPT)):
            return False
        return not why_not_resumed(self.expected, self._trained.ranks[0])

    def train_again(self) -> None:
        """From the checkpoints, and to overfit."""
        if self._trained and self._resumes:
            self._interrupt_and_resume(self._trained)
        if self._trained:
            self._overfit()

    def _doubtful_forks(self) -> list[str]:
        """A wheel is blamed only for what it does under its real launcher."""
        facts = self._journal.facts_of(self.plan)
        phases = [name for name in (INTERRUPT, *RESUMES, OVERFIT) if name in facts.phases]
        if not any(launch.forked for name in phases if (launch := facts.phases[name].launch)):
            return []
        checks = (DECLARED[one.id] for one in judge_case(facts).checks if one.status in ("failed", "not-run"))
        read = tuple(read.phase for check in checks for read in check.reads_for(self.expected))
        is_doubtful = any(name.startswith(read) or launch_problem(facts.phases[name]) for name in phases)
        return phases if is_doubtful else []

    def deepen(self, *, layers: bool = True) -> None:
        if not self._trained:
            return
        if layers:
            self.rebuild_layers()
        with self.forking(TRAIN) if self._resumes or self.planned.case.overfit else nullcontext():
            self.reload()
            self.train_again()
        if forked := self._doubtful_forks():
            for phase in forked:
                self.forget(phase)
            self.train_again()

    def measure(self, suffix: str = "") -> None:
        """Launches of their own, so that no save and none of the probe's copies is in the figures."""
        perf, settings = self.planned.case.perf, self.plan.settings
        if not (perf and self._trained):
            return
        args, count = self.planned.for_timing(perf.warm_up + perf.steps)
        overrides = _NO_KERNEL_CACHES if suffix == UNCACHED else None
        for name, length in settings.perf_phases.items():
            data = {"data": self.data(name, self._long_rows(length, count))} if length else {}
            self.launch(name + suffix, overrides, args=args, warm_up=perf.warm_up, length=length, **data)

    def serve(self, adapter: Path | None) -> None:
        if serve := self.planned.case.serve:
            own = str(shutil.copytree(adapter, self.folder / "adapter")) if adapter else None
            self.launch(SERVE, serve=serve.model_dump(mode="json", by_alias=False) | {"adapter": own})
