"""`run`: seal, install, launch, judge."""

import itertools
import secrets
import shlex
import traceback
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from importlib.metadata import version
from pathlib import Path

from acceptance.checks.judge import judge_run
from acceptance.checks.wheels import unpublishable
from acceptance.contracts.config import Environment
from acceptance.contracts.plan import CasePlan
from acceptance.contracts.run import EnvironmentRecord, RunRecord
from acceptance.contracts.verdict import Verdict
from acceptance.environment.candidates import choose_wheels, find_files, python_of, wanted_extras
from acceptance.environment.from_index import parse_pins
from acceptance.environment.installer import Installer
from acceptance.environment.mounts import mount_links
from acceptance.environment.preparation import Preparation
from acceptance.environment.provenance import audit
from acceptance.errors import EXIT_CODES, Cancelled, RunnerError, UsageError, describe_os_error
from acceptance.pipeline.case import CaseRun
from acceptance.pipeline.launching import Site
from acceptance.pipeline.sealing import Sealer
from acceptance.pipeline.workspace import cache_folder, install_probe, probe_digest, remove, workspace
from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import ConfigFile
from acceptance.planning.models import model_source, provide_model
from acceptance.redaction import Redactor, without_credentials
from acceptance.reporting.progress import Progress
from acceptance.scheduling import gpus
from acceptance.scheduling.signals import shielded
from acceptance.storage import Output, read_evidence


@dataclass(frozen=True)
class Request:
    config: ConfigFile
    wheels: tuple[str, ...]
    pins: tuple[str, ...]
    cases: tuple[str, ...]
    output: Path
    offline: bool
    keep_checkpoints: bool

    def rerun(self, case: str) -> str:
        words = ["train-acceptance", "run", "--config", str(self.config.path)]
        words += [word for wheel in self.wheels for word in ("--wheel", wheel)]
        words += [word for pin in self.pins for word in ("--from-index", pin)]
        words += ["--case", case, "--output", f"{self.output}-{case}", *["--offline"] * self.offline]
        return shlex.join(words)


class Run:
    """Making one reads and checks all that the user gave; nothing is written until `execute`."""

    _scratch: Path

    def __init__(self, request: Request, redact: Redactor, progress: Progress) -> None:
        self._request, self._redact, self._progress = request, redact, progress
        config = request.config
        cases = config.select(request.cases)
        self._planned = {name: plan_case(name, case, config) for name, case in cases.items()}
        self._sources = {name: model_source(name, case.model, config) for name, case in cases.items()}
        self._mounts = {name: mount_links(case.environment, config) for name, case in cases.items()}
        self._files, self._pins = find_files(request.wheels), parse_pins(request.pins)
        self._output = Output(request.output)
        self._environments: dict[str, Environment] = {}
        self._preparations: dict[str, Preparation] = {}
        self._models: dict[str, Path] = {}
        self._serial = itertools.count(1)
        self._record = RunRecord(
            format=1,
            run_id=secrets.token_hex(8),
            tool_version=version("train-acceptance"),
            probe_sha256=probe_digest(),
            started=datetime.now(timezone.utc),
            source="index" if request.pins else "files",
            partial=len(cases) < len(config.config.cases),
            publish=config.config.publish,
            cases=[self._plan(name) for name in cases],
        )

    def _plan(self, name: str) -> CasePlan:
        planned = self._planned[name]
        shared = (key for key, known in self._environments.items() if known == planned.case.environment)
        key = next(shared, name)
        self._environments[key] = planned.case.environment
        return CasePlan(
            name=name,
            settings=planned.settings,
            policy=planned.policy,
            args=without_credentials(planned.args),
            lora=planned.lora,
            data=planned.data_facts(),
            environment=key,
            rerun=self._request.rerun(name),
        )

    def _installer(self, environment: Environment) -> Installer:
        folder = self._scratch / f"env-{next(self._serial)}"
        config, offline = self._request.config, self._request.offline
        return Installer(environment, config, cache_folder(), folder, self._redact, offline=offline)

    def _seal(self) -> bool:
        sealer = Sealer(self._scratch / "sealed", self._installer)
        environments = list(self._environments.values())
        self._progress.stage("candidates", "sealing")
        try:
            for path in self._files:
                sealer.add(path)
            sealer.add_pins(self._pins, environments)
            sealer.build_sdists(environments, lambda stage: self._progress.stage("candidates", stage))
        finally:
            self._record.candidates = [entry.candidate for entry in sealer.sealed]
        if any(candidate.problems for candidate in self._record.candidates):
            return False
        for key, environment in self._environments.items():
            wheels = choose_wheels(key, environment, sealer.sealed)
            record = EnvironmentRecord(
                python=python_of(environment), wheels=[w.candidate.filename for w in wheels]
            )
            wanted = wanted_extras(environment) or {}
            extras = wanted | {name: pin.extras | wanted.get(name, set()) for name, pin in self._pins.items()}
            self._record.environments[key] = record
            self._preparations[key] = Preparation(
                environment, self._installer(environment), wheels, extras, record, self._redact
            )
        for problem in unpublishable(self._record.candidates, self._record.publish) if self._files else ():
            self._progress.warn(f"wheel.publishable: {problem}. The gate will refuse it.")
        return True

    def _attempt(self, subject: CasePlan | EnvironmentRecord, action: Callable[[], None]) -> None:
        """A fault of the runner ends one case or one environment, and the others go on."""
        try:
            action()
        except RunnerError as error:
            subject.trouble = self._redact(str(error))
        finally:
            self._output.save_run(self._record)

    def _fetch_model(self, plan: CasePlan) -> None:
        if plan.settings.device == "cuda":
            gpus.ensure_gpus(plan.settings.ranks)
        self._progress.stage(plan.name, f"preparing the model {plan.settings.model}")
        folder = self._scratch / "cases" / plan.name
        folder.mkdir(parents=True)
        source = self._sources[plan.name]
        self._models[plan.name], plan.model = provide_model(
            source, plan.settings, folder, offline=self._request.offline
        )

    def _run_case(self, plan: CasePlan, preparation: Preparation) -> None:
        planned, folder = self._planned[plan.name], self._scratch / "cases" / plan.name
        plan.identity = self._record.identity_of(plan)
        self._output.save_run(self._record)
        cwd = folder / "cwd"
        cwd.mkdir()
        for target, source in self._mounts[plan.name].items():
            (cwd / target).parent.mkdir(parents=True, exist_ok=True)
            (cwd / target).symlink_to(source)

        def on_stage(stage: str) -> None:
            self._progress.stage(plan.name, stage)

        on_gpus = plan.settings.device == "cuda"
        with gpus.lease(plan.settings.ranks, on_stage) if on_gpus else nullcontext(list[str]()) as lease:
            site = Site(
                python=preparation.prefix / "bin" / "python",
                entry=install_probe(folder / "probe"),
                cwd=cwd,
                lease=lease,
                timeout=planned.case.timeout,
                stall=planned.case.stall,
                evidence=self._output.case(plan.name),
                redact=self._redact,
            )
            case = CaseRun(
                self._record.run_id,
                planned,
                plan,
                preparation,
                self._models[plan.name],
                folder,
                site,
                on_stage,
            )
            case.run()
        if self._request.keep_checkpoints:
            case.keep_checkpoints()
        remove(folder)

    def _run_environment(self, key: str, preparation: Preparation) -> None:
        plans = [plan for plan in self._record.cases if plan.environment == key and not plan.trouble]
        if not plans:
            return
        preparation.recipes = [plan.settings.recipe for plan in plans]
        preparation.import_timeout = max(300, *(self._planned[plan.name].case.stall for plan in plans))
        if preparation.prepare(lambda stage: self._progress.stage(f"environment of {key}", stage)):
            for plan in plans:
                self._attempt(plan, partial(self._run_case, plan, preparation))
        if preparation.record.before:
            preparation.record.after = audit(preparation.prefix, preparation.wheels)
        remove(preparation.installer.folder)

    def _stages(self) -> None:
        if not self._seal():
            return
        for plan in self._record.cases:
            self._attempt(plan, partial(self._fetch_model, plan))
        for key, preparation in self._preparations.items():
            self._attempt(preparation.record, partial(self._run_environment, key, preparation))

    def execute(self) -> tuple[Verdict, int]:
        """The verdict, which is written on every ending but a usage error, and the exit code."""
        cancelled = None
        with ExitStack() as cleanup:
            self._output.claim()
            try:
                self._scratch = cleanup.enter_context(workspace(self._record.run_id))
                self._stages()
            except UsageError:
                self._output.abandon()
                raise
            except Cancelled as error:
                self._record.trouble, cancelled = str(error), error
            except RunnerError as error:
                self._record.trouble = self._redact(str(error))
            except OSError as error:
                self._record.trouble = self._redact(describe_os_error(error))
            except Exception as error:
                self._record.trouble = self._redact(
                    f"train-acceptance itself failed: {error!r}. Please report it."
                )
                self._progress.warn(self._redact(traceback.format_exc()))
            with shielded():
                self._output.release()
                self._output.save_run(self._record)
                verdict = judge_run(read_evidence(self._output.folder, self._record))
                self._output.save_verdict(verdict)
        return verdict, cancelled.exit_code if cancelled else EXIT_CODES[verdict.status]
