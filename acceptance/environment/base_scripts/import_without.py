"""python import_without.py ORDER RESULT: runs import statements as if some packages were not installed.

ORDER holds the statements, and the packages to hide, each with its top-level modules. If a statement fails,
RESULT gets the statement, its error, and the hidden package that it most likely missed.
"""

import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def _canonical(name: str | None) -> str:
    return re.sub(r"[-_.]+", "-", name or "").lower()


class _Hiding:
    """Stands in front of one finder of sys.meta_path."""

    def __init__(self, finder: Any, hidden: dict[str, list[str]], asked: list[str]) -> None:
        self._finder = finder
        self._hidden = hidden
        self._owners = {module: project for project, modules in hidden.items() for module in modules}
        self._asked = asked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self._owners:
            self._asked.append(self._owners[name])
            return None
        find = getattr(self._finder, "find_spec", None)
        return find(name, path, target) if find else None

    def find_distributions(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        find = getattr(self._finder, "find_distributions", None)
        for distribution in find(*args, **kwargs) if find else ():
            project = _canonical(distribution.metadata["Name"])
            if project in self._hidden:
                self._asked.append(project)
            else:
                yield distribution


def _first_cause(error: BaseException) -> BaseException:
    cause = error.__cause__ or error.__context__
    return _first_cause(cause) if cause else error


def _failure(statement: str, error: BaseException, hidden: dict[str, list[str]], asked: list[str]) -> Any:
    cause = _first_cause(error)
    missing = str(getattr(cause, "name", "")).partition(".")[0]
    named = [project for project, modules in hidden.items() if missing in modules]
    return {
        "statement": statement,
        "package": next(iter(named or asked[-1:]), None),
        "error": traceback.format_exception_only(cause)[-1].strip(),
    }


def main() -> None:
    order = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    asked: list[str] = []
    sys.meta_path[:] = [_Hiding(finder, order["hidden"], asked) for finder in sys.meta_path]
    for statement in order["statements"]:
        try:
            exec(statement, {})
        except (Exception, SystemExit) as error:
            failure = _failure(statement, error, order["hidden"], asked)
            Path(sys.argv[2]).write_text(json.dumps(failure), encoding="utf-8")
            break
    os._exit(0)  # A large library takes a second to shut down.


if __name__ == "__main__":
    main()
