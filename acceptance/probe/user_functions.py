"""The functions that a case names as FILE:NAME."""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .blame import NotUnderstoodError, lacks_memory
from .job import Job
from .recorder import describe

BUILT_IN = str(Path(__file__).with_name("for_scripts") / "train_acceptance.py")


class UserFunctions:
    """Made while training runs, since a script's own functions must be taken from the running script."""

    def __init__(self, job: Job) -> None:
        named = [*job.rewards, *filter(None, [job.reference_loss])]
        files = {BUILT_IN, *(entry.rpartition(":")[0] for entry in named)} if named else set()
        by_name = {Path(file).name: file for file in files}
        self.namespaces: dict[str, dict[str, Any]] = {}
        """The globals of each of those files that has been run."""
        for module in list(sys.modules.values()) if files else ():
            namespace = vars(module) if type(module) is type(sys) else {}
            path = Path(namespace.get("__file__") or "")
            if path.name in by_name and path.resolve() == Path(by_name[path.name]).resolve():
                self.namespaces.setdefault(by_name[path.name], namespace)

    def _function(self, file: str, name: str) -> Callable[..., Any]:
        if file not in self.namespaces:
            sys.path.append(str(Path(file).parent))
            self.namespaces[file] = runpy.run_path(file, run_name=Path(file).stem)
        function: Callable[..., Any] = self.namespaces[file][name]
        return function

    def call(self, entry: str, use: Callable[[Callable[..., Any]], Any]) -> Any:
        """Returns `use(function)`. An exception in it is the case's to mend, and not the wheel's."""
        file, _, name = entry.rpartition(":")
        try:
            return use(self._function(file, name))
        except (Exception, SystemExit) as error:
            if isinstance(error, Exception) and lacks_memory(error):
                raise
            raise NotUnderstoodError(
                f"The case's {Path(file).name}:{name} failed with {describe(error)}. Correct it."
            ) from error
