"""The launches that one case needs, in order."""

import itertools
import shutil
from pathlib import Path
from typing import Any

from acceptance.checks.applicability import applies
from acceptance.checks.launches import launch_problem
from acceptance.contracts.evidence import Phase
from acceptance.contracts.plan import (
    INTERRUPT,
    LAYERS,
    OVERFIT,
    RELOAD,
    RESUMES,
    SERVE,
    TRAIN,
    UNCACHED,
    resume_stops,
)
from acceptance.pipeline.jobs import Jobs
from acceptance.planning.data_file import Row

# The probe's analyses, in the order that they run, each with the checks that read it.
_ANALYSES = {
    "saved": ("adapter.saved",),
    # Before any analysis has touched the adapter.
    "layers_recorded": ("model.layers", "grad.layers"),
    "base": ("base.loaded", "base.frozen"),
    "sync": ("ranks.in-sync",),
    "final_distance": ("resume.continuity",),
    "rows": ("data.labels", "data.sharding", "data.coverage"),
    "coverage": ("grad.coverage", "adapter.moved"),
    "replay": ("loss.replay", "grad.replay", "grad.slope"),
    "slope": ("grad.slope",),
    "causal_error": ("model.causal",),
    "falls": ("loss.falls",),
    "holdout": ("loss.holdout",),
    "randomness": ("model.reference",),
    "logits_kept": ("model.reference", "adapter.reload"),
}
_OVERFIT_RATE = 5e-3
# Enough text for a token of any usual tokenizer, on average.
_CHARACTERS_PER_TOKEN = 8
# oneDNN and torch's wrapper of it keep up to 1,024 CPU kernels, one for each shape. A mixture of experts
# meets new shapes at every step, so while those caches fill, they look like a leak.
_NO_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}


class CaseRun(Jobs):
    _trained: Phase | None = None

    def _needs(self, *checks: str) -> bool:
        return any(applies(check, self.plan) for check in checks)

    def _interrupt_and_resume(self, train: Phase) -> None:
        first = train.ranks[0]
        stops = resume_stops(len(first.steps), first.trainer.epochs if first.trainer else self.plan.epochs)
        start: dict[str, Any] = {}
        for phase, stop in zip((INTERRUPT, *RESUMES), (*stops, None) if stops else (), strict=False):
            analyses = [] if stop else ["final_distance"]
            record = self.launch(phase, save_step=stop, stop=bool(stop), analyses=analyses, **start).launch
            if not record or record.ending != "interrupted" or record.checkpoint_problem:
                return
            start = {
                "resume_step": stop,
                "resume_from": str(self.folder / "saved" / phase / f"checkpoint-{stop}"),
            }

    def _overfit(self) -> None:
        """Every step sees the same rows: the shortest ones, as many as one micro-batch on each rank holds."""
        overfit = self.planned.case.overfit
        if overfit is None:
            return
        shortest = sorted(self.planned.rows, key=lambda row: len(str(row["messages"])))
        rows = [
            {"messages": shortest[at % len(shortest)]["messages"]} for at in range(self.planned.global_batch)
        ]
        args = self.planned.args | {
            "max_steps": overfit.steps,
            "num_train_epochs": overfit.steps,
            "gradient_accumulation_steps": 1,
            "learning_rate": overfit.learning_rate or _OVERFIT_RATE,
        }
        args |= {} if self.plan.settings.recipe == "script" else {"lr_scheduler_type": "constant"}
        args |= {} if overfit.clipping else {"max_grad_norm": 0.0}
        args.pop("train_on_prompt", None)
        data = self.data("overfit", rows)
        self.launch(OVERFIT, args=args, data=data, freeze=overfit.freeze, analyses=["overfit"])

    def _long_rows(self, length: int, count: int) -> list[Row]:
        """The case's own answers, run together. The recipe cuts each row to `length` tokens."""
        answers = itertools.cycle(row["messages"][-1]["content"] for row in self.planned.rows)
        rows = []
        for number in range(count):
            parts, size = [], 0
            while size < length * _CHARACTERS_PER_TOKEN:
                parts.append(next(answers))
                size += len(parts[-1]) + 1
            turns = (("user", f"Text {number}"), ("assistant", " ".join(parts)))
            rows.append({"messages": [{"role": role, "content": text} for role, text in turns]})
        return rows

    def train(self) -> bool:
        """Whether there is a training run to build on."""
        analyses = [name for name, checks in _ANALYSES.items() if self._needs(*checks)]
        # The main launch saves a checkpoint too: saving must not disturb the training that follows.
        saves = self.plan.settings.depth != "smoke" and self.plan.settings.provides("resume")
        train = self.launch(TRAIN, analyses=analyses, save_step=1 if saves else None)
        if not launch_problem(train) and 0 in train.ranks and train.ranks[0].steps:
            self._trained = train
        return self._trained is not None

    def deepen(self) -> None:
        if not self._trained:
            return
        if all(facts.layers_recorded for facts in self._trained.ranks.values()):
            self.launch(LAYERS)
        if self._trained.ranks[0].logits_kept:
            self.launch(RELOAD)
        if self._needs("resume.state"):
            self._interrupt_and_resume(self._trained)
        self._overfit()

    def measure(self, suffix: str = "") -> None:
        """Launches of their own, so that no save and none of the probe's copies is in the figures."""
        perf, settings = self.planned.case.perf, self.plan.settings
        if not (perf and self._trained):
            return
        steps = perf.warm_up + perf.steps
        args = self.planned.args | {"max_steps": steps, "num_train_epochs": steps}
        args |= {} if settings.recipe == "script" else {"save_strategy": "no"}
        args |= (
            {"packing": False, "neat_packing": False}
            if args.get("packing") or args.get("neat_packing")
            else {}
        )
        count = self.planned.global_batch * args["gradient_accumulation_steps"] * steps
        overrides = _NO_KERNEL_CACHES if suffix == UNCACHED else None
        for name, length in settings.perf_phases.items():
            data = {"data": self.data(name, self._long_rows(length, count))} if length else {}
            self.launch(name + suffix, overrides, args=args, warm_up=perf.warm_up, length=length, **data)

    def serve(self, adapter: Path | None) -> None:
        if serve := self.planned.case.serve:
            own = str(shutil.copytree(adapter, self.folder / "adapter")) if adapter else None
            self.launch(SERVE, serve=serve.model_dump(mode="json", by_alias=False) | {"adapter": own})
