"""`run`: seal, install, launch, judge."""

import itertools
import secrets
import sys
from contextlib import ExitStack, suppress
from datetime import datetime, timezone
from functools import cached_property, partial
from pathlib import Path

from acceptance import __version__
from acceptance.cache import cache_folder
from acceptance.checks.judge import judge_run
from acceptance.contracts.base import EVIDENCE_FORMAT
from acceptance.contracts.config import Environment
from acceptance.contracts.plan import CasePlan
from acceptance.contracts.run import EnvironmentRecord, RunRecord
from acceptance.contracts.verdict import Verdict
from acceptance.environment.archives import Sealed
from acceptance.environment.candidates import (
    NEWEST_PROVEN_PYTHON,
    best_fit,
    choose_wheels,
    extras_of,
    find_files,
    proven_python,
    python_of,
)
from acceptance.environment.container import ContainerSandbox
from acceptance.environment.engine import Engine, find_engine
from acceptance.environment.from_index import parse_pins
from acceptance.environment.installer import Installer
from acceptance.environment.mounts import config_mounts
from acceptance.environment.preparation import Preparation
from acceptance.errors import EXIT_CODES, Cancelled, NoRoomError, RunnerError, UsageError
from acceptance.pipeline.advice import differences_from, gate_warnings
from acceptance.pipeline.baselines import Baselines
from acceptance.pipeline.changes import finding_changes
from acceptance.pipeline.dispatch import Dispatcher
from acceptance.pipeline.jobs import ReadyCase
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.locking import other_python, shared_pins
from acceptance.pipeline.pruning import make_room, prune
from acceptance.pipeline.references import References
from acceptance.pipeline.releases import Releases
from acceptance.pipeline.request import Request
from acceptance.pipeline.resuming import resumption
from acceptance.pipeline.sealing import Sealer
from acceptance.pipeline.workspace import probe_digest, remove_dead_containers, workspace
from acceptance.planning.cases import notes_of, plan_cases
from acceptance.planning.models import ensure_trainable, model_source, order_model, provide_model
from acceptance.planning.workflow import current_origin, current_tag
from acceptance.redaction import Redactor
from acceptance.reporting.html import as_html
from acceptance.reporting.junit import as_junit
from acceptance.reporting.progress import Progress
from acceptance.scheduling.leases import Applicant
from acceptance.scheduling.needs import Want, ensure_disk, ensure_possible
from acceptance.scheduling.signals import shielded
from acceptance.scheduling.slurm.queueing import ensure_fit_for_slurm
from acceptance.storage import Output, read_evidence, write_atomically


class Run:
    """Making one reads and checks all that the user gave; nothing is written until `execute`."""

    _scratch: Path

    def __init__(self, request: Request, redact: Redactor, progress: Progress) -> None:
        self._request, config = request, request.config
        config.select(request.cases)  # An unknown name is refused before the output is touched.
        self._resumed = resumption(request.output.absolute(), current_origin()) if request.resume else None
        passed = self._resumed.passed if self._resumed and request.cases else []
        cases = config.with_needed(
            (*request.cases, *(name for name in passed if name in config.config.cases))
        )
        self._planned = plan_cases(cases, config)
        self._sources = {
            name: model_source(name, case.model, config, request.host.models) for name, case in cases.items()
        }
        self._files, self._pins = find_files(request.wheels), parse_pins(request.pins)
        self._environments: dict[str, Environment] = {}
        self._serial = itertools.count(1)
        self._record = RunRecord(
            format=EVIDENCE_FORMAT,
            run_id=self._resumed.run_id if self._resumed else secrets.token_hex(8),
            tool_version=__version__,
            probe_sha256=probe_digest(),
            started=datetime.now(timezone.utc),
            origin=current_origin(),
            source="index" if request.pins else "files",
            partial=len(cases) < len(config.config.cases),
            publish=config.config.publish,
            cases=[self._plan(name) for name in cases],
            notes=list(map(redact, notes_of(self._planned.values(), config))),
        )
        self._mounts = {key: config_mounts(entry, config) for key, entry in self._environments.items()}
        self._shared_pins = {
            key: shared_pins(request.lock, key, entry) for key, entry in self._environments.items()
        }
        self._journal = Journal(
            self._record, Output(request.output, resumed=bool(self._resumed)), redact, progress
        )

    def _waits(self, name: str) -> bool:
        serve = self._planned[name].case.serve
        return bool(serve and serve.adapter)

    def _plan(self, name: str) -> CasePlan:
        planned = self._planned[name]
        shared = (key for key, known in self._environments.items() if known == planned.case.environment)
        # A case that serves an adapter comes after all others, and so has an environment of its own.
        key = name if self._waits(name) else next((key for key in shared if not self._waits(key)), name)
        self._environments[key] = planned.case.environment
        return planned.plan(key, self._request.rerun(name))

    @cached_property
    def _engine(self) -> Engine:
        engine = find_engine(self._request.host.containers, cache_folder())
        remove_dead_containers(engine)
        return engine

    def _installer(self, environment: Environment, *, for_releases: bool = False) -> Installer:
        """--index-url is for the project's own releases. On a test index, other names are anyone's."""
        folder, offline, sandbox = self._scratch / f"env-{next(self._serial)}", self._request.offline, None
        if container := environment.container:
            sandbox = ContainerSandbox(
                self._engine, container, self._record.run_id, self._scratch, pull=not offline
            )
        config, redact = self._request.config, self._journal.redact
        return Installer(
            environment,
            config,
            cache_folder(),
            folder,
            redact,
            offline=offline,
            sandbox=sandbox,
            refresh=bool(self._pins),
            first_index=self._request.index_url if for_releases else None,
        )

    def _learn_pythons(self) -> None:
        """An inherited Python decides which wheels fit."""
        for key, environment in self._environments.items():
            if environment.inherit:
                with suppress(RunnerError):  # Installing will meet it again, and end that environment alone.
                    self._environments[key] = environment.model_copy(
                        update={"python": self._installer(environment).python}
                    )

    def _choose_quick_starts_python(self) -> None:
        """It has no config to name one in, and a runner's own may be too new for the training libraries."""
        python = proven_python()
        wheels = [path.name for path in self._files if path.suffix == ".whl"]
        is_too_new = sys.version_info[:2] > NEWEST_PROVEN_PYTHON
        if self._request.config.quick_start and is_too_new and (not wheels or best_fit(wheels, python)):
            for key, environment in self._environments.items():
                self._environments[key] = environment.model_copy(update={"python": python})

    def _seal(self) -> list[Sealed]:
        installer = partial(self._installer, for_releases=bool(self._pins))
        sealer = Sealer(self._scratch / "sealed", installer, self._record.publish)
        environments = list(self._environments.values())
        on_stage = partial(self._journal.progress.stage, "candidates")
        with self._journal.span("candidates", "seal", "sealing"):
            try:
                for path in self._files:
                    sealer.add(path)
                sealer.add_pins(self._pins, environments)
                if self._request.for_release:
                    sealer.compare_sdists(environments, self._record.publish, on_stage)
                sealer.build_sdists(environments, on_stage)
            finally:
                self._record.candidates = [entry.candidate for entry in sealer.sealed]
        return sealer.sealed

    def _preparations(self, sealed: list[Sealed]) -> dict[str, Preparation]:
        chosen = {key: choose_wheels(key, entry, sealed) for key, entry in self._environments.items()}
        if self._files and self._request.for_release:
            problems = gate_warnings(self._request.config, sealed, self._environments.values(), current_tag())
            self._record.gate_will_refuse = [self._journal.redact(problem) for problem in problems]
        for problem in self._record.gate_will_refuse:
            self._journal.progress.warn(f"{problem}. The gate will refuse it.")
        preparations = {}
        for key, environment in self._environments.items():
            names = [wheel.candidate.filename for wheel in chosen[key]]
            record = self._record.environments[key] = EnvironmentRecord(
                python=python_of(environment), wheels=names
            )
            extras = extras_of(environment, self._pins)
            with self._journal.attempt(record):
                installer = self._installer(environment)
                preparation = Preparation(
                    environment, installer, chosen[key], extras, record, self._journal.redact
                )
                preparation.mounts, preparation.links = self._mounts[key]
                preparation.shared_pins = self._shared_pins[key]
                if other := other_python(self._request.lock, environment):
                    preparation.soft_pins = True
                    self._record.notes.append(
                        f"The shared lock is for Python {other}, and case {key} has {record.python}, so its "
                        "versions hold only if they fit. Set 'python' under 'environment'."
                    )
                preparations[key] = preparation
        return preparations

    def _make_ready_with_room(self, plan: CasePlan) -> ReadyCase:
        asked = set()
        while True:
            try:
                return self._make_ready(plan)
            except NoRoomError as lack:
                if lack.place in asked:
                    raise
                asked.add(lack.place)
                for line in make_room(lack.place, lack.needed):
                    self._journal.progress.stage("cache", line)

    def _make_ready(self, plan: CasePlan) -> ReadyCase:
        planned, folder = self._planned[plan.name], self._scratch / "cases" / plan.name
        if self._request.executor == "slurm":
            ensure_fit_for_slurm(planned.case)
        else:
            ensure_possible(Want.of(planned.case), self._request.host.gpus)
        ensure_disk(planned.case.needs.disk, self._scratch)
        folder.mkdir(parents=True, exist_ok=True)
        with self._journal.span(plan.name, "model", f"preparing the model {plan.settings.model}"):
            source = self._sources[plan.name]
            if source.is_built_in_environment:
                model, order = order_model(source, plan, folder, offline=self._request.offline)
                return ReadyCase(planned, plan, model, folder, order)
            model, plan.model = provide_model(source, plan.settings, folder, offline=self._request.offline)
            ensure_trainable(plan)
        return ReadyCase(planned, plan, model, folder)

    def _ensure_required_modules_exist(self, sealed: list[Sealed]) -> None:
        """A misspelt one would have no function to fail on."""
        files = [path for wheel in sealed if wheel.candidate.kind == "wheel" for path in wheel.files]
        for plan in self._record.cases:
            for module in filter(None, plan.policy.modules_to_exercise):
                stem = module.replace(".", "/")
                if not any(path.startswith((f"{stem}/", f"{stem}.py")) for path in files):
                    raise UsageError(
                        f"cases.{plan.name}.require: no candidate has the module {module}.",
                        "Correct its name.",
                    )

    def _prepare(self) -> tuple[dict[str, Preparation], list[ReadyCase]]:
        """Seals the candidates and provides the models. Both are empty if a candidate is not valid."""
        self._learn_pythons()
        self._choose_quick_starts_python()
        sealed = self._seal()
        if any(entry.candidate.problems for entry in sealed):
            return {}, []
        self._ensure_required_modules_exist(sealed)
        preparations, ready = self._preparations(sealed), []
        for plan in (plan for plan in self._record.cases if plan.environment in preparations):
            with self._journal.attempt(plan):
                ready.append(self._make_ready_with_room(plan))
        return preparations, ready

    @cached_property
    def _applicant(self) -> Applicant:
        origin, request = self._record.origin, self._request
        return Applicant(
            self._record.run_id, request.host.gpus, request.gpu_wait, origin.url if origin else None
        )

    @cached_property
    def _releases(self) -> Releases:
        fetcher = partial(self._installer, for_releases=True)
        return Releases(self._journal, self._scratch / "baseline", self._installer, fetcher)

    def _dispatcher(self) -> Dispatcher:
        baselines, adapters = Baselines(self._releases), self._scratch / "adapters"
        return Dispatcher(self._request, self._journal, self._applicant, baselines, adapters, self._resumed)

    def _stages(self) -> None:
        preparations, ready = self._prepare()
        if any(file.problems for file in self._record.candidates):
            return
        dispatcher = self._dispatcher()
        compared = list(preparations.values()) if self._request.for_release else []
        with finding_changes(compared, self._releases, self._journal):
            dispatcher.run(dict(sorted(preparations.items(), key=lambda item: self._waits(item[0]))), ready)
        References(dispatcher, self._releases, preparations).run(ready)
        self._record.notes += differences_from(self._request.earlier, self._record)

    def _prune(self) -> None:
        with suppress(OSError):  # The verdict stands all the same.
            for line in prune(self._request.host, after_a_run=True):
                if line.startswith("Removed"):
                    self._journal.progress.stage("cache", line)

    @property
    def run_id(self) -> str:
        return self._record.run_id

    def execute(self) -> tuple[Verdict, int]:
        """The verdict, which is written on every ending but a usage error, and the exit code."""
        cancelled, output = None, self._journal.output
        with ExitStack() as cleanup:
            if self._resumed:
                self._resumed.set_aside()
            output.claim()
            try:
                self._scratch = cleanup.enter_context(workspace(self._record.run_id))
                self._stages()
            except UsageError as error:
                if not (output.folder / "cases").exists():
                    output.abandon()
                    raise
                self._record.trouble = self._journal.redact(str(error))  # Other cases have left evidence.
            except (Cancelled, Exception) as error:
                self._journal.note_trouble(self._record, error)
                cancelled = error if isinstance(error, Cancelled) else None
            with shielded():
                output.release()
                self._journal.save()
                evidence = read_evidence(output.folder, self._record)
                output.save_verdict(verdict := judge_run(evidence))
                with suppress(OSError):  # On a full disk, the verdict is what matters.
                    write_atomically(output.folder / "junit.xml", as_junit(verdict))
                    write_atomically(output.folder / "report.html", as_html(verdict, [evidence]))
        if not cancelled:
            self._prune()
        return verdict, cancelled.exit_code if cancelled else EXIT_CODES[verdict.status]
