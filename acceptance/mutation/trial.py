"""One case, launched again and again with other edits."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.environment import Installed, unexercised
from acceptance.checks.findings import finding
from acceptance.checks.judge import judge_case
from acceptance.checks.outcomes import named
from acceptance.contracts.plan import REPEAT, TRAIN
from acceptance.contracts.verdict import CheckResult
from acceptance.mutation.drawing import Lines
from acceptance.pipeline.case import CaseRun
from acceptance.pipeline.jobs import WRITABLE
from acceptance.pipeline.workspace import remove
from acceptance.probe.job import IMPORTS, LINES
from acceptance.storage import read_regular


def _unordered(value: Any) -> Any:
    """A set is saved in another order by each process."""
    if isinstance(value, dict):
        return {key: _unordered(item) for key, item in value.items()}
    return sorted(map(json.dumps, value)) if isinstance(value, list) else value


class Trial(CaseRun):
    @property
    def facts(self) -> CaseFacts:
        return self._journal.facts_of(self.plan)

    def results(self) -> dict[str, CheckResult]:
        facts = self.facts
        idle = unexercised(Installed(facts))
        exercised = finding("failed", f"{', '.join(idle)} never ran.") if idle else finding("passed", "")
        checks = [*judge_case(facts).checks, named("candidate.exercised", exercised)]
        return {check.id: check for check in checks}

    def lines(self) -> Lines:
        """The candidates' lines that the train launch ran."""
        found = defaultdict(set)
        for path in (self.folder / TRAIN).glob(f"rank-*.{LINES}"):
            for of_a_process in read_regular(path).splitlines():
                for file, numbers in json.loads(of_a_process).items():
                    found[file].update(numbers)
        return found

    def listings_from(self, other: Path, phase: str) -> Path:
        """Another trial's lists of imports. The variables that they read name its folders, not these."""
        (own := self.folder / "listings" / phase).mkdir(parents=True)
        theirs, ours = (json.dumps(f"{folder}/")[1:-1].encode() for folder in (other, self.folder))
        for path in (other / phase).glob(f"rank-*.{IMPORTS}"):
            (own / path.name).write_bytes(read_regular(path).replace(theirs, ours))
        return own

    def saved_configs(self) -> dict[str, Any]:
        """What the repeat launch has saved to say how its tensors are to be loaded."""
        configs = {}
        for name in ("adapter_config.json", "config.json"):
            with suppress(OSError, ValueError):
                configs[name] = _unordered(json.loads(read_regular(self.folder / "saved" / REPEAT / name)))
        return configs

    def start_afresh(self, *, keeps_repeat: bool = False) -> None:
        """A library's cache in the home folder could hide an edit."""
        for phase in self.plan.settings.phases:
            if not (keeps_repeat and phase == REPEAT):
                self.forget(phase)
        # The folders themselves stay, since a warm process is in one of them.
        for path in [path for name in WRITABLE for path in (self.folder / name).iterdir()]:
            if path.is_dir() and not path.is_symlink():
                remove(path)
            else:
                path.unlink()
        self.lay_out()
        self._trained = None

    def stages(self) -> Iterator[Callable[[], object]]:
        """The launches of `run`, but for the timed ones."""
        yield from (self.train, self.rebuild_layers, self.reload, self.train_again)

    @property
    def _kept_evidence(self) -> Path:
        return self.folder / "unedited"

    def keep_evidence(self) -> None:
        remove(self._kept_evidence)
        shutil.copytree(self._evidence, self._kept_evidence)

    def restore_evidence(self, *, keeps_repeat: bool = False) -> None:
        """The unedited wheel's, for a case that is compared with this one."""
        for phase in self._kept_evidence.iterdir():
            if not (keeps_repeat and phase.name == REPEAT):
                remove(self._evidence / phase.name)
                shutil.copytree(phase, self._evidence / phase.name)
