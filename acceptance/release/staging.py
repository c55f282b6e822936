"""Copies the accepted files to where the upload step finds them, and nothing else."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from acceptance.contracts.run import Candidate
from acceptance.errors import RunnerError, UsageError
from acceptance.storage import sha256_of


def dependency_order(files: list[Candidate]) -> list[str]:
    """Each project after those that it requires. In a cycle, what is needed always goes before an extra."""
    requires: dict[str, list[Requirement]] = {file.name: [] for file in files}
    for file in files:
        requires[file.name] += map(Requirement, file.requires)
    order: list[str] = []

    def waiting(project: str) -> tuple[int, int, str]:
        others = [
            r for r in requires[project] if canonicalize_name(r.name) in requires.keys() - {project, *order}
        ]
        return sum("extra" not in str(r.marker) for r in others), len(others), project

    while left := requires.keys() - set(order):
        order.append(min(left, key=waiting))
    return order


@dataclass(frozen=True)
class Stage:
    folder: Path

    def __post_init__(self) -> None:
        if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise UsageError(
                f"{self.folder} is not empty, and was left as it is.", "Stage into a new folder."
            )

    @property
    def everything(self) -> Path:
        return self.folder / "all"

    @property
    def by_project(self) -> Path:
        return self.folder / "by-project"

    def fill(self, files: dict[Path, Candidate]) -> list[str]:
        """The projects, in the order in which to upload them."""
        self.everything.mkdir(parents=True)
        try:
            for source, file in files.items():
                copy = Path(shutil.copyfile(source, self.everything / source.name))
                if sha256_of(copy) != file.sha256:
                    raise RunnerError(f"{source} changed while the gate ran.", "Stop what is writing to it.")
                (self.by_project / file.name).mkdir(parents=True, exist_ok=True)
                os.link(copy, self.by_project / file.name / copy.name)
        except BaseException:
            for folder in (self.everything, self.by_project):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        order = dependency_order(list(files.values()))
        (self.folder / "order.txt").write_text("".join(f"{project}\n" for project in order), encoding="utf-8")
        return order
