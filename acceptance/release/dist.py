"""The folder that is about to be uploaded."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from acceptance.contracts.config import Publish
from acceptance.contracts.run import Candidate, Contents, Origin
from acceptance.environment.contents import contents_of
from acceptance.errors import UsageError
from acceptance.storage import files_below, sha256_of


@dataclass(frozen=True)
class Dist:
    folder: Path
    files: dict[tuple[str, str], Path]
    """By name and SHA-256."""
    origin: Origin | None = None
    limits: Publish | None = None

    def path_of(self, candidate: Candidate) -> Path:
        return self.files[candidate.filename, candidate.sha256]

    def holds(self, candidate: Candidate) -> bool:
        return (candidate.filename, candidate.sha256) in self.files

    @cached_property
    def _contents(self) -> list[Contents]:
        return [contents for path in self.files.values() if (contents := contents_of(path, self.limits))]

    @property
    def digests(self) -> set[str]:
        """Of each file's bytes, and of its sources."""
        return {digest for _, digest in self.files} | {contents.sources for contents in self._contents}

    def holds_a_build_of(self, candidate: Candidate, origin: Origin | None) -> bool:
        """Compilers seldom give the same bytes twice, so within one commit the sources alone decide."""
        if self.holds(candidate):
            return True
        if candidate.contents is None:
            return False
        if origin and self.origin and origin.commit == self.origin.commit:
            return candidate.contents.sources in self.digests
        return candidate.contents in self._contents


def read_dist(folder: Path, origin: Origin | None = None, limits: Publish | None = None) -> Dist:
    if not folder.is_dir():
        raise UsageError(f"--dist {folder} is not a folder.", "Name the folder that will be uploaded.")
    # uv leaves a .gitignore there, and the publish action an attestation beside each file.
    paths = [
        path for path in files_below(folder) if path.name != ".gitignore" and path.suffix != ".attestation"
    ]
    return Dist(folder, {(path.name, sha256_of(path)): path for path in paths}, origin, limits)
