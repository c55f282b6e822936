"""Which candidates' code runs, as opposed to being merely installed or imported."""

import fnmatch
import sys
import sysconfig
import threading
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from .. import wire
from ..job import Job

_PASSIVE = ("<module>", "__getattr__", "__dir__")  # Lazy packages run these on a bare import.
_DEEPEST_HELPER = 12


def _serves_an_import(frame: FrameType | None) -> bool:
    """Whether a call is made on behalf of a lazy module, which imports as its attributes are read."""
    for _ in range(_DEEPEST_HELPER):
        if frame is None:
            return False
        code = frame.f_code
        if code.co_name in ("__getattr__", "__dir__") and frame.f_globals.get(code.co_name) is not None:
            return True
        if code.co_varnames[:1] == ("self",) and issubclass(type(frame.f_locals.get("self")), ModuleType):
            return True
        frame = frame.f_back
    return False


def _matches(entry: str, module: str, function: str) -> bool:
    entry = entry.replace(":", ".").replace("-", "_")
    if f"{module}.{function}.".startswith(f"{entry}."):
        return True
    # Python 3.10 does not tell a method's class.
    return sys.version_info < (3, 11) and entry.startswith(f"{module}.") and entry.endswith(f".{function}")


class Usage:
    """A profiler that switches itself off once it has seen all that it looks for."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._site = sysconfig.get_paths()["purelib"]
        self._owners = job.candidate_files
        self._expected = {name for name, wheel in job.candidates.items() if wheel["expected"]}
        self._ran: dict[str, str] = {}
        self._exercised: dict[str, str] = {}
        self._awaited = {
            (f"{self._site}/{file}", line, name): function
            for wheel in job.candidates.values()
            for file, line, name, function in wheel["changed"]
        }
        self._changed: set[str] = set()
        self._seen: set[Any] = set()
        self._active = False

    def start(self) -> None:
        self._active = True
        threading.setprofile(self._on_event)
        sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if not self._active:
            sys.setprofile(None)
        elif event == "call":
            code = frame.f_code
            key = (code.co_filename, code.co_firstlineno, code.co_name)
            self._note_change(key)
            if key not in self._seen and code.co_name not in _PASSIVE:
                if code.co_filename in self._owners and _serves_an_import(frame):
                    return
                self._seen.add(key)
                function = getattr(code, "co_qualname", code.co_name)
                self._note(code.co_filename, str(frame.f_globals.get("__name__")), function)
        elif event == "c_call":
            module = getattr(argument, "__module__", None)
            if isinstance(module, str) and (module, argument.__name__) not in self._seen:
                self._seen.add((module, argument.__name__))
                namespace = getattr(sys.modules.get(module), "__dict__", {})
                self._note(namespace.get("__file__") or "", module, argument.__name__)

    def _note_change(self, key: tuple[str, int, str]) -> None:
        if key in self._awaited:
            self._changed.add(self._awaited.pop(key))
            self._rest_if_done()

    def _on_event_for_changes(self, frame: FrameType, event: str, _argument: Any) -> None:
        """This one may stay for the whole job, so it does as little as it can."""
        if event != "call":
            return
        code = frame.f_code
        if not self._active:
            sys.setprofile(None)
        elif code.co_filename in self._owners:
            self._note_change((code.co_filename, code.co_firstlineno, code.co_name))

    def _note(self, file: str, module: str, function: str) -> None:
        if owner := self._owners.get(file):
            self._ran.setdefault(owner, f"{module}.{function}")
        for entry in self._job.exercises:
            if _matches(entry, module, function):
                self._exercised.setdefault(entry, f"{module}.{function}")
        self._rest_if_done()

    def _rest_if_done(self) -> None:
        has_exercised = len(self._exercised) == len(set(self._job.exercises))
        if not (self._expected <= self._ran.keys() and has_exercised):
            return
        if self._awaited:
            sys.setprofile(self._on_event_for_changes)
        else:
            self._active = False

    def _libraries(self) -> list[str]:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        paths = {line.split(maxsplit=5)[-1] for line in lines}
        return sorted(path for path in paths if path.startswith(self._site) and ".so" in Path(path).name)

    def stop(self) -> wire.Usage:
        self._active = False
        threading.setprofile(None)
        libraries = self._libraries()
        for path in libraries:
            # A wheel with next to no Python is called through torch.ops or ctypes, which no profiler sees.
            owner = self._owners.get(path)
            if owner and self._job.candidates[owner]["native_only"]:
                self._ran.setdefault(owner, Path(path).name)
            for entry in self._job.exercises:
                if ".so" in entry and fnmatch.fnmatch(Path(path).name, entry):
                    self._exercised.setdefault(entry, Path(path).name)
        modules = (name for wheel in self._job.candidates.values() for name in wheel["modules"])
        files = {name: getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in modules}
        return wire.Usage(
            ran=self._ran,
            exercised=self._exercised,
            changed=sorted(self._changed),
            # The candidates' own first, in case the list is cut.
            libraries=[
                path[len(self._site) + 1 :] for path in sorted(libraries, key=lambda p: p not in self._owners)
            ][:400],
            origins={name: file for name, file in files.items() if file},
        )
