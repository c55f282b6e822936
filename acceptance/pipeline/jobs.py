"""A case's folder, and how one of its launches is put together."""

import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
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
from acceptance.probe.job import IMPORTS, INPUTS, STARTS_RANKS, Job
from acceptance.recipes import expect
from acceptance.scheduling.launchers import Accelerate, Direct, Launcher, Torchrun, torchrun_variables
from acceptance.scheduling.leases import Lease
from acceptance.scheduling.processes import Invocation
from acceptance.scheduling.signals import raise_if_cancelled
from acceptance.scheduling.warm import WarmProcess, warm_process
from acceptance.storage import read_regular

WRITABLE = ("cwd", "home", "kept", "saved")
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
        self._parents: dict[str, list[WarmProcess]] = {}
        self.always: dict[str, Any] = {}
        """Fields of the job, for every launch."""
        journal.save()
        self._evidence = journal.output.case(plan.name)
        self._entry = install_probe(folder / "probe")
        self.lay_out()
        self._rows = self.data("train", self.planned.rows)
        self._held_out = self.data("holdout", self.planned.evaluation_rows)

    def lay_out(self) -> None:
        for name in WRITABLE:
            (self.folder / name).mkdir(exist_ok=True)
        for target, source in self.preparation.links.items():
            (self.folder / "cwd" / target).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / "cwd" / target).symlink_to(source)

    def use(
        self, lease: Lease, watch: Callable[[], None] = lambda: None, most_seconds: float = math.inf
    ) -> None:
        """`watch` is called while a launch runs, and ends it by raising."""
        self._watch = watch
        case, holds = self.planned.case, [*lease.holds, *self.preparation.holds]
        runtime = self.preparation.runtime

        def control(nodes: int) -> str | None:
            return runtime.control(lease, nodes * case.ranks // case.nodes, nodes)

        self._site = Site(
            lease,
            holds,
            min(case.timeout, most_seconds),
            case.stall,
            self._evidence,
            self._journal.redact,
            self.folder,
            runtime.torch_cuda,
            states_gpu_memory=bool(case.needs.gpu_memory),
            states_host_memory=bool(case.needs.host_memory),
            inputs=self._read_elsewhere() if lease.allocation else (),
            control=control if runtime.can_control else None,
        )

    def _read_elsewhere(self) -> list[Path]:
        mounts = (mount.source for mount in self.preparation.mounts)
        paths = (self.model, *self.model.iterdir(), *self.planned.named_files, *mounts)
        return [path.resolve() for path in paths if path.exists()]

    @property
    def is_on_a_cluster(self) -> bool:
        return self._site.lease.allocation is not None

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
        if phase != LAYERS:
            return self._site
        without_gpus = Lease(id=self._site.lease.id, allocation=self._site.lease.allocation)
        return replace(self._site, lease=without_gpus, holds=self.preparation.holds)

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
        allocation = self._site.lease.allocation
        stamp = {
            "format": EVIDENCE_FORMAT,
            "run_id": self._journal.record.run_id,
            "identity": self.plan.identity,
        }
        return Job(
            stamp=stamp | {"case": planned.name, "phase": phase, "world_size": settings.world_size(phase)},
            **planned.for_the_probe,
            device=settings.device,
            nodes=settings.nodes_of(phase),
            file_delay=allocation.settings.file_delay if allocation else 0,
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
            zero_on_cpu=self._is_zero_on_cpu(phase),
            starts_ranks=self._starts_ranks and phase not in _ALONE,
            user_folders=[] if phase in (LAYERS, RELOAD) else self._user_folders,
            exercises=settings.exercises if main else [],
            candidates={
                wheel.candidate.name: {
                    "files": [path for path in wheel.files if path.endswith(".py") or ".so" in path],
                    "modules": wheel.candidate.modules,
                    "expected": main and not is_metapackage(wheel.candidate, record.candidates, metapackages),
                    "changed": self.preparation.changed_in(wheel),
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
        writes = [self.preparation.prefix, *(self.folder / name for name in (*WRITABLE, phase))]
        return Access([*readable(reads), *self.preparation.mounts, *writable(*writes)], lease.gpus)

    def _launcher(self, phase: str) -> Launcher:
        if phase in _ALONE or self._starts_ranks:
            return Direct()
        nodes, settings = self.plan.settings.nodes, self.planned.accelerate
        return Torchrun(nodes) if settings is None else Accelerate(settings, nodes)

    def _is_zero_on_cpu(self, phase: str) -> bool:
        return bool(self.expected.uses_zero) and self.plan.settings.device == "cpu" and phase not in _ALONE

    def _variables(self, phase: str) -> dict[str, str]:
        settings, lease = self.plan.settings, self._site_of(phase).lease
        cores = lease.allocation.settings.cpus_per_rank if lease.allocation else None
        on_the_cpu = cpu_variables(settings.world_size(phase), tiny=settings.tiny, cores=cores)
        variables = {} if lease.gpus else on_the_cpu
        variables |= {"DS_ACCELERATOR": "cpu"} if self._is_zero_on_cpu(phase) else {}
        home = self.folder / "home"
        return variables | self.preparation.runtime.variables(home, lease, serves=phase == SERVE)

    # Forking.

    def _rank_entry(self, phase: str, rank: int) -> Invocation:
        own = {} if phase in _ALONE else torchrun_variables(rank, self.plan.settings.ranks)
        words = [str(self.preparation.prefix / "bin/python"), str(self._entry)]
        return Invocation(words, self._variables(phase) | own, self.folder / "cwd")

    def _can_fork(self, phase: str) -> bool:
        if self.preparation.environment.container or self.is_on_a_cluster or self._site_of(phase).lease.gpus:
            return False
        if phase in _ALONE:
            return True
        return isinstance(self._launcher(phase), Torchrun) and not self._job(phase).is_a_command

    @contextmanager
    def forking(self, phase: str, listings: Path | None = None) -> Iterator[None]:
        """Within the block, launches like that one are forked from processes that have made its imports.

        Each has its rank's own variables, since libraries read them as they are imported. `listings` is
        the folder of that launch, if it was not this case's own.
        """
        ranks = range(self.plan.settings.world_size(phase))
        paths = [(listings or self.folder / phase) / f"rank-{rank}.{IMPORTS}" for rank in ranks]
        key = phase if phase in _ALONE else TRAIN
        with ExitStack() as started:
            if key not in self._parents and self._can_fork(phase) and all(map(Path.is_file, paths)):
                log, holds = self.folder / f"warm-{phase}.log", self.preparation.holds
                self._parents[key] = [
                    started.enter_context(warm_process(self._rank_entry(phase, rank), path, log, holds))
                    for rank, path in enumerate(paths)
                ]
                started.callback(self._parents.pop, key)
            yield

    def _parents_of(self, phase: str) -> list[WarmProcess]:
        parents = self._parents.get(phase if phase in _ALONE else TRAIN, [])
        return parents if all(one.is_ready(self.preparation.import_timeout) for one in parents) else []

    # Launching.

    def forget(self, phase: str) -> None:
        for folder in (self.folder, self.folder / "saved", self._evidence):
            remove(folder / phase)

    def launch(self, phase: str, overrides: Mapping[str, str] | None = None, **changes: Any) -> Phase:
        """A command that turns out to start ranks of its own is started again, and then only once."""
        self._site_of(phase).lease.restore()
        launched = self._launch(phase, overrides, changes)
        if self._starts_ranks or not (self.folder / phase / STARTS_RANKS).exists():
            return launched
        self.forget(phase)
        self._starts_ranks = True
        return self._launch(phase, overrides, changes)

    def _launch(self, phase: str, overrides: Mapping[str, str] | None, changes: dict[str, Any]) -> Phase:
        job = asdict(replace(self._job(phase), **self.always, **changes))
        folder = self.folder / phase
        folder.mkdir()
        (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
        parents = [] if overrides or job["warm_up"] is not None else self._parents_of(phase)
        if parents:
            entry = self._rank_entry(phase, 0)
            invocation = replace(entry, words=[*entry.words, str(folder / "job.json")])
        else:
            ranks = job["stamp"]["world_size"]
            start = self._launcher(phase).command(self.preparation.prefix / "bin/python", ranks, folder)
            invocation = self.preparation.installer.sandbox.invocation(
                [*start, self._entry, folder / "job.json"],
                self._variables(phase) | dict(overrides or {}),
                self.folder / "cwd",
                self._access(phase),
            )
        progress, subject = self._journal.progress, self._journal.subject(self.plan.name)
        subject += " (on the CPU)" * (phase == LAYERS)

        def on_stage(stage: str) -> None:
            self._watch()
            progress.stage(subject, f"{phase}: {stage}")

        try:
            return launch(self._site_of(phase), job, invocation, on_stage, parents)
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
