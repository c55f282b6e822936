"""The launches that one case needs, in order."""

import json
import shutil
from pathlib import Path
from typing import Any

from acceptance.checks.applicability import applies
from acceptance.checks.launches import launch_problem
from acceptance.checks.wheels import is_metapackage
from acceptance.contracts.evidence import Phase
from acceptance.contracts.plan import INTERRUPT, OVERFIT, RELOAD, RESUMES, TRAIN, CasePlan, resume_stops
from acceptance.environment.preparation import Preparation
from acceptance.environment.sandbox import Access, readable, writable
from acceptance.environment.variables import cpu_variables, job_variables, lease_variables
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.launching import Site, launch
from acceptance.pipeline.workspace import install_probe
from acceptance.planning.cases import PlannedCase
from acceptance.planning.data_file import Row, as_json_lines
from acceptance.scheduling.launchers import Accelerate, Direct, Launcher, Torchrun
from acceptance.scheduling.leases import Lease

# The probe's analyses, in the order that they run, each with the checks that read it.
_ANALYSES = {
    "saved": ("adapter.saved",),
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
    "logits_kept": ("model.reference", "adapter.reload"),
}
_WRITABLE = ("cwd", "home", "kept", "saved")
_THIN_PYTHON_BYTES = 1024
_OVERFIT_RATE = 5e-3


class CaseRun:
    """Making one lays out the case's folder, so that the launch can follow the lease at once."""

    _site: Site

    def __init__(
        self,
        planned: PlannedCase,
        plan: CasePlan,
        preparation: Preparation,
        model: Path,
        folder: Path,
        journal: Journal,
    ) -> None:
        self.planned, self.plan, self.preparation = planned, plan, preparation
        self.model, self.folder, self._journal = model, folder, journal
        self._evidence = journal.output.case(plan.name)
        self._entry = install_probe(folder / "probe")
        for name in _WRITABLE:
            (folder / name).mkdir()
        for target, source in preparation.links.items():
            (folder / "cwd" / target).parent.mkdir(parents=True, exist_ok=True)
            (folder / "cwd" / target).symlink_to(source)

    def _needs(self, *checks: str) -> bool:
        return any(applies(check, self.plan) for check in checks)

    def _data(self, name: str, rows: list[Row]) -> str:
        path = self.folder / f"{name}.jsonl"
        path.write_text(as_json_lines(rows), encoding="utf-8")
        return str(path)

    def _job(self, phase: str) -> dict[str, Any]:
        planned, settings = self.planned, self.plan.settings
        ranks = 1 if phase == RELOAD else settings.ranks
        stamp = {
            "format": 1,
            "run_id": self._journal.record.run_id,
            "identity": self.plan.identity,
            "case": planned.name,
        }
        return {
            "stamp": stamp | {"phase": phase, "world_size": ranks},
            "recipe": settings.recipe,
            "device": settings.device,
            "args": planned.args,
            "lora": planned.lora,
            "script": [str(planned.script), *planned.case.script[1:]] if planned.case.script else [],
            "model": str(self.model),
            "data": self._data("train", planned.rows),
            "holdout": self._data("holdout", planned.holdout),
            "output": str(self.folder / "saved" / (TRAIN if phase == RELOAD else phase)),
            "folder": str(self.folder / phase),
            "kept": str(self.folder / "kept"),
            "holds": [str(path) for path in self._site.lease.files],
            "analyses": [],
            "objective": settings.planned_objective,
            "sequence_parallel": settings.sequence_parallel,
            "unused": settings.unused,
            "freeze": [],
            "exercises": settings.exercises if phase == TRAIN else [],
            "candidates": {
                wheel.candidate.name: {
                    "files": [path for path in wheel.files if path.endswith(".py") or ".so" in path],
                    "modules": wheel.candidate.modules,
                    "expected": phase == TRAIN and not is_metapackage(wheel.candidate),
                    "native_only": wheel.candidate.python_bytes < _THIN_PYTHON_BYTES,
                }
                for wheel in self.preparation.wheels
            },
            "saves_peft": settings.provides("peft"),
            "merge": self._needs("adapter.merge"),
            "save_step": None,
            "stop": False,
            "resume_step": 0,
            "resume_from": None,
        }

    def _access(self, phase: str) -> Access:
        """A job can write inside its folders, and cannot put a link in the place of one."""
        lease, script = self._site.lease, self.planned.script
        # The files of a hub snapshot are links.
        blobs = {path.resolve().parent for path in self.model.iterdir() if path.is_symlink()}
        reads = [*([script.parent] if script else []), self.folder, self.model, *sorted(blobs), *lease.files]
        writes = [self.preparation.prefix, *(self.folder / name for name in (*_WRITABLE, phase))]
        return Access([*readable(reads), *self.preparation.mounts, *writable(*writes)], lease.gpus)

    def _launch(self, phase: str, **changes: Any) -> Phase:
        job, folder, preparation = self._job(phase) | changes, self.folder / phase, self.preparation
        folder.mkdir()
        (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
        ranks, accelerate, lease = job["stamp"]["world_size"], self.planned.accelerate, self._site.lease
        launcher: Launcher = (
            Direct() if phase == RELOAD else Torchrun() if accelerate is None else Accelerate(accelerate)
        )
        start = launcher.command(preparation.prefix / "bin/python", ranks, folder)
        variables = {} if lease.gpus else cpu_variables(ranks, tiny=self.plan.settings.tiny)
        variables |= job_variables(preparation.environment, preparation.prefix, self.folder / "home")
        invocation = preparation.installer.sandbox.invocation(
            [*start, self._entry, folder / "job.json"],
            variables | lease_variables(lease),
            self.folder / "cwd",
            self._access(phase),
        )
        progress = self._journal.progress
        return launch(
            self._site, job, invocation, lambda stage: progress.stage(self.plan.name, f"{phase}: {stage}")
        )

    def _interrupt_and_resume(self, train: Phase) -> None:
        first = train.ranks[0]
        stops = resume_stops(len(first.steps), first.trainer.epochs if first.trainer else self.plan.epochs)
        start: dict[str, Any] = {}
        for phase, stop in zip((INTERRUPT, *RESUMES), (*stops, None) if stops else (), strict=False):
            analyses = [] if stop else ["final_distance"]
            record = self._launch(phase, save_step=stop, stop=bool(stop), analyses=analyses, **start).launch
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
        data = self._data("overfit", rows)
        self._launch(OVERFIT, args=args, data=data, freeze=overfit.freeze, analyses=["overfit"])

    def run(self, lease: Lease) -> None:
        case = self.planned.case
        self._site = Site(
            lease,
            [*lease.holds, *self.preparation.holds],
            case.timeout,
            case.stall,
            self._evidence,
            self._journal.redact,
        )
        analyses = [name for name, checks in _ANALYSES.items() if self._needs(*checks)]
        # The main launch saves a checkpoint too: saving must not disturb the training that follows.
        saves = self.plan.settings.depth != "smoke" and self.plan.settings.provides("resume")
        train = self._launch(TRAIN, analyses=analyses, save_step=1 if saves else None)
        if launch_problem(train) or 0 not in train.ranks or not train.ranks[0].steps:
            return
        if train.ranks[0].logits_kept:
            self._launch(RELOAD)
        if self._needs("resume.state"):
            self._interrupt_and_resume(train)
        self._overfit()

    def keep_checkpoints(self) -> None:
        saved = self.folder / "saved"
        for path in list(saved.rglob("*")):
            # Whoever uploads the evidence would follow a link.
            if path.is_symlink() or not (path.is_file() or path.is_dir()):
                path.unlink(missing_ok=True)
        shutil.move(saved, self._evidence / "checkpoints")
