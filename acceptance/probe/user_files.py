"""Keeps a checkout from standing in for the wheel, and notes which of the user's files a job reads."""

import os
import sys
from importlib import machinery, util
from pathlib import Path
from types import FrameType
from typing import Any

from .job import INPUTS, Job

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_NEVER_SHIPPED = ("tests", "test", "examples", "scripts", "benchmarks", "tools", "ci", "utils", "helpers")
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def _importing_file(frame: FrameType | None) -> str:
    """The file with the import statement. For `import_module`, that is importlib itself."""
    probe_folder = str(Path(__file__).parent)
    while frame and frame.f_code.co_filename.startswith(("<frozen importlib", probe_folder)):
        frame = frame.f_back
    return frame.f_code.co_filename if frame else ""


class UserFiles:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._folders = tuple(os.path.realpath(folder) + os.sep for folder in job.user_folders)
        installed = (sys.prefix, sys.base_prefix, job.model, str(Path(__file__).parent))
        self._own = tuple(os.path.realpath(folder) + os.sep for folder in installed)
        self._candidate_files = job.candidate_files
        self._modules = {module for wheel in job.candidates.values() for module in wheel["modules"]}
        self._projects = {name.replace("-", "_") for name in job.candidates}
        self._seen: set[str] = set()
        self.withheld: dict[str, str] = {}
        """The folder of each module that an import was not given."""

    def _users_path(self, path: str) -> str | None:
        """The path without links, if it is one of the user's and not of an installed package."""
        if "-packages" in path:
            return None
        real = os.path.realpath(path)
        inside = (real + os.sep).startswith(self._folders) and not (real + os.sep).startswith(self._own)
        return real if inside else None

    def _is_checkout(self, folder: str) -> bool:
        return any(Path(folder, name).exists() for name in (*_PROJECT_FILES, *self._modules))

    def _belongs_in_the_wheel(self, spec: machinery.ModuleSpec, folder: str, importer: str) -> bool:
        name = spec.name
        is_package = spec.submodule_search_locations is not None
        if name in self._modules:
            # A regular package that shadows the wheel's is for env.provenance to report.
            return spec.origin is None
        if name in self._projects:
            return True
        if is_package and name.startswith(tuple(f"{known}_" for known in self._modules | self._projects)):
            return True
        if importer in self._candidate_files:
            script = self._job.script_file
            return self._is_checkout(folder) or bool(script and Path(script).parent.samefile(folder))
        is_regular_package = is_package and spec.origin is not None
        return is_regular_package and name not in _NEVER_SHIPPED and self._is_checkout(folder)

    def _finder(self, folder: str) -> machinery.FileFinder:
        """A path hook. It leaves all folders but the user's to the usual one."""
        if not (self._users_path(folder) and Path(folder).is_dir()):
            raise ImportError(folder)
        owner = self

        class Finder(machinery.FileFinder):
            def find_spec(self, fullname: str, target: Any = None) -> machinery.ModuleSpec | None:
                spec = super().find_spec(fullname, target)
                if spec is None or "." in fullname:
                    return spec
                if owner._belongs_in_the_wheel(spec, self.path, _importing_file(sys._getframe())):
                    owner.withheld[fullname] = self.path
                    return None
                return spec

        return Finder(folder, *_LOADERS)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not isinstance(arguments[0], str | os.PathLike):
            return
        path = os.fsdecode(arguments[0])
        if path in self._seen:
            return
        self._seen.add(path)
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if path.endswith(".pyc") and Path(path).parent.name == "__pycache__" and path.count(".cpython-"):
            path = util.source_from_cache(f"{path.partition('.cpython-')[0]}.cpython.pyc")
        if real := self._users_path(path):
            # At once, since a rank may be killed, and by any process of the job.
            with Path(self._job.folder, INPUTS).open("ab") as listing:
                listing.write(os.fsencode(real) + b"\0")

    def watch(self) -> None:
        if not self._folders:
            return
        sys.path_hooks.insert(0, self._finder)
        for folder in list(sys.path_importer_cache):
            if self._users_path(folder):
                del sys.path_importer_cache[folder]
        sys.addaudithook(self._on_event)

    def explain(self, error: BaseException) -> str:
        """A sentence to follow the error's own, if it comes from a module that was withheld."""
        name = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
        if name not in self.withheld:
            return ""
        return f". There is one in {self.withheld[name]}, which is not used, since the wheel lacks it"
