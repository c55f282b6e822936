"""A case's folder, and how one of its launches is put together."""

import json
import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from acceptance.cache import cache_folder
from acceptance.checks.applicability import applies, wanted
from acceptance.checks.wheels import is_metapackage
from acceptance.contracts.base import EVIDENCE_FORMAT
from acceptance.contracts.evidence import Phase
from acceptance.contracts.plan import LAYERS, RELOAD, SERVE, TRAIN, CasePlan
from acceptance.environment.inputs import digests_of, files_read, named_in_mounts, variables_of
from acceptance.environment.preparation import Preparation
from acceptance.environment.sandbox import Access, readable, writable
from acceptance.environment.variables import cpu_variables
from acceptance.pipeline.asking import asked_of_the_probe
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.launching import Site, launch
from acceptance.pipeline.workspace import install_probe, remove
from acceptance.planning.cases import PlannedCase
from acceptance.planning.pictures import with_images_written
from acceptance.planning.row_forms import Row
from acceptance.probe.job import INPUTS, STARTS_RANKS, Job
from acceptance.recipes import expect
from acceptance.scheduling.launchers import Accelerate, Direct, Launcher, Torchrun
from acceptance.scheduling.leases import Lease
from acceptance.scheduling.signals import raise_if_cancelled
from acceptance.storage import read_regular

_WRITABLE = ("cwd", "home", "kept", "saved")
_ALONE = (LAYERS, RELOAD, SERVE)
_MAIN = (TRAIN, SERVE)
_THIN_PYTHON_BYTES = 1024


def _copy(source: str | Path, target: str | Path) -> None:
    """In blocks, so that a cancellation need not wait for a large file."""
    with Path(source).open("rb") as original, Path(target).open("wb") as copy:
        while block := original.read(2**23):
            raise_if_cancelled()
            copy.write(block)


def _link_hops(folder: Path) -> set[Path]:
    """The folders that a model's links lead through. The files of a hub snapshot are links."""
    hops = set()
    for path in (path for path in folder.iterdir() if path.exists()):
        while path.is_symlink():
            path = Path(os.path.normpath(path.parent.resolve() / path.readlink()))
            hops.add(path.parent)
    return hops


@dataclass(frozen=True)
class ReadyCase:
    """A case whose model is there, or has an `order` for its environment to build."""

    planned: PlannedCase
    plan: CasePlan
    model: Path
    folder: Path
    order: dict[str, Any] | None = None


class Jobs:
    """Making one lays out the case's folder, so that the launch can follow the lease at once."""

    _site: Site
    _watch: Callable[[], None]

    def __init__(self, ready: ReadyCase, preparation: Preparation, journal: Journal) -> None:
        self.planned, self.model, self.preparation, self._journal = (
            ready.planned,
            ready.model,
            preparation,
            journal,
        )
        self.plan, self.folder = plan, folder = ready.plan, ready.folder
        self.expected, self._starts_ranks = expect(plan), "ranks" in plan.settings.offers
        plan.identity, plan.audit = journal.record.identity_of(plan), None
        plan.inputs = self._inputs = variables_of(self.planned, journal.record.run_id)
        self._began = time.time()
        journal.save()
        self._evidence = journal.output.case(plan.name)
        self._entry = install_probe(folder / "probe")
        for name in _WRITABLE:
            (folder / name).mkdir()
        for target, source in preparation.links.items():
            (folder / "cwd" / target).parent.mkdir(parents=True, exist_ok=True)
            (folder / "cwd" / target).symlink_to(source)
        self._rows = self.data("train", self.planned.rows)
        self._held_out = self.data("holdout", self.planned.evaluation_rows)

    def use(self, lease: Lease, watch: Callable[[], None] = lambda: None) -> None:
        """`watch` is called while a launch runs, and ends it by raising."""
        self._watch = watch
        case, holds = self.planned.case, [*lease.holds, *self.preparation.holds]
        cuda = self.preparation.runtime.torch_cuda
        self._site = Site(
            lease,
            holds,
            case.timeout,
            case.stall,
            self._evidence,
            self._journal.redact,
            cuda,
            states_gpu_memory=bool(case.needs.gpu_memory),
        )

    @property
    def _user_folders(self) -> list[str]:
        """Where a job can find files of the user's, as it sees them."""
        folders = [path.parent for path in self.planned.named_files]
        folders += [mount.target for mount in self.preparation.mounts]
        if self.planned.command or "PYTHONPATH" in self.planned.case.environment.env:
            folders.append(self.preparation.installer.config.locate("."))
        return sorted(set(map(str, folders)))

    def _note_inputs(self, phase: str) -> None:
        """So that a later change to a file that the job read makes its pass stale."""
        mounts = self.preparation.mounts
        paths = set(named_in_mounts(self.planned, mounts, self.folder / "cwd")) if phase in _MAIN else set()
        with suppress(OSError):
            paths.update(files_read(read_regular(self.folder / phase / INPUTS), mounts))
        allowed = [*map(Path, self._user_folders), *(mount.source for mount in mounts)]
        own = (cache_folder(), self._journal.output.folder.resolve(), self.model)
        known = {path.resolve() for path in self.planned.named_files}
        chosen = (
            path
            for path in paths - known
            # The list is the job's own, so in a container it must not lead to other files of the host.
            if any(path.resolve().is_relative_to(folder.resolve()) for folder in allowed)
            and not any(map(path.is_relative_to, own))
        )
        digests = digests_of(chosen, self.preparation.installer.config, self._began)
        self._inputs.files = digests | self._inputs.files

    def _site_of(self, phase: str) -> Site:
        return (
            replace(self._site, lease=Lease(), holds=self.preparation.holds)
            if phase == LAYERS
            else self._site
        )

    def data(self, name: str, rows: list[Row]) -> str:
        path = self.folder / f"{name}.jsonl"
        written = [with_images_written(row, self.folder / "images") for row in rows]
        text = self.planned.as_json_lines(written, is_training=rows is self.planned.rows)
        path.write_text(text, encoding="utf-8")
        return str(path)

    def _job(self, phase: str) -> Job:
        planned, settings, main = self.planned, self.plan.settings, phase == self.plan.settings.main_phase
        record = self._journal.record
        metapackages = record.publish.metapackages
        stamp = {
            "format": EVIDENCE_FORMAT,
            "run_id": self._journal.record.run_id,
            "identity": self.plan.identity,
        }
        return Job(
            stamp=stamp | {"case": planned.name, "phase": phase, "world_size": settings.world_size(phase)},
            **planned.for_the_probe,
            device=settings.device,
            model=str(self.model),
            data=self._rows,
            holdout=self._held_out,
            output=str(self.folder / "saved" / (TRAIN if phase == RELOAD else phase)),
            folder=str(self.folder / phase),
            kept=str(self.folder / "kept"),
            holds=[str(path) for path in self._site_of(phase).lease.files],
            analyses=wanted(self.plan, phase),
            trained_ranks=settings.ranks,
            **asked_of_the_probe(self.expected),
            has_images=settings.has_images,
            sequence_parallel=settings.sequence_parallel,
            unused=settings.unused,
            zero_on_cpu=self.expected.uses_zero and settings.device == "cpu" and phase not in _ALONE,
            starts_ranks=self._starts_ranks and phase not in _ALONE,
            user_folders=[] if phase in (LAYERS, RELOAD) else self._user_folders,
            exercises=settings.exercises if main else [],
            candidates={
                wheel.candidate.name: {
                    "files": [path for path in wheel.files if path.endswith(".py") or ".so" in path],
                    "modules": wheel.candidate.modules,
                    "expected": main and not is_metapackage(wheel.candidate, record.candidates, metapackages),
                    "native_only": wheel.candidate.python_bytes < _THIN_PYTHON_BYTES,
                }
                for wheel in self.preparation.wheels
            },
            merge=applies("adapter.merge", self.plan),
        )

    def _access(self, phase: str) -> Access:
        """A job can write inside its folders, and cannot put a link in the place of one."""
        lease, scripts = (
            self._site_of(phase).lease,
            dict.fromkeys(path.parent for path in self.planned.named_files),
        )
        blobs = _link_hops(self.model)
        reads = [*scripts, self.folder, self.model, *sorted(blobs), *lease.files]
        writes = [self.preparation.prefix, *(self.folder / name for name in (*_WRITABLE, phase))]
        return Access([*readable(reads), *self.preparation.mounts, *writable(*writes)], lease.gpus)

    def launch(self, phase: str, overrides: Mapping[str, str] | None = None, **changes: Any) -> Phase:
        """A command that turns out to start ranks of its own is started again, and then only once."""
        self._site_of(phase).lease.restore()
        launched = self._launch(phase, overrides, changes)
        if self._starts_ranks or not (self.folder / phase / STARTS_RANKS).exists():
            return launched
        for folder in (self.folder, self.folder / "saved", self._evidence):
            remove(folder / phase)
        self._starts_ranks = True
        return self._launch(phase, overrides, changes)

    def _launch(self, phase: str, overrides: Mapping[str, str] | None, changes: dict[str, Any]) -> Phase:
        job, folder, preparation = (
            asdict(replace(self._job(phase), **changes)),
            self.folder / phase,
            self.preparation,
        )
        folder.mkdir()
        (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
        ranks, accelerate, lease = (
            job["stamp"]["world_size"],
            self.planned.accelerate,
            self._site_of(phase).lease,
        )
        launcher: Launcher = Torchrun() if accelerate is None else Accelerate(accelerate)
        launcher, runtime = (
            Direct() if phase in _ALONE or self._starts_ranks else launcher,
            preparation.runtime,
        )
        start = launcher.command(preparation.prefix / "bin/python", ranks, folder)
        variables = {} if lease.gpus else cpu_variables(ranks, tiny=self.plan.settings.tiny)
        variables |= {"DS_ACCELERATOR": "cpu"} if job["zero_on_cpu"] else {}
        variables |= runtime.variables(self.folder / "home", lease, serves=phase == SERVE)
        invocation = preparation.installer.sandbox.invocation(
            [*start, self._entry, folder / "job.json"],
            variables | dict(overrides or {}),
            self.folder / "cwd",
            self._access(phase),
        )
        progress, subject = self._journal.progress, self._journal.subject(self.plan.name)
        subject += " (on the CPU)" * (phase == LAYERS)

        def on_stage(stage: str) -> None:
            self._watch()
            progress.stage(subject, f"{phase}: {stage}")

        try:
            return launch(self._site_of(phase), job, invocation, on_stage)
        finally:
            if phase not in (LAYERS, RELOAD):
                self._note_inputs(phase)
            progress.done(subject)

    def copy_adapter(self, target: Path) -> None:
        """What the main launch saved, without its checkpoints."""
        target.mkdir(parents=True)
        for path in (self.folder / "saved" / TRAIN).glob("*"):
            if path.is_file() and path.resolve() == path:
                _copy(path, target / path.name)

    def keep_checkpoints(self) -> None:
        saved = self.folder / "saved"
        for path in list(saved.rglob("*")):
            # Whoever uploads the evidence would follow a link.
            if path.is_symlink() or not (path.is_file() or path.is_dir()):
                path.unlink(missing_ok=True)
        shutil.move(saved, self._evidence / "checkpoints", _copy)
