"""Finds what the candidates need and do not declare, by importing them with such packages hidden."""

import ast
import json
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from pydantic import BaseModel

from acceptance.contracts.config import Environment
from acceptance.contracts.run import Candidate, ImportResult
from acceptance.environment.base import SCRIPTS, Base
from acceptance.errors import RunnerError
from acceptance.scheduling.processes import Outcome
from acceptance.storage import read_regular, write_atomically


class _Failure(BaseModel):
    statement: str
    package: str | None
    error: str


def _unguarded(tree: ast.AST) -> Iterator[ast.AST]:
    """Outermost first. What is under `try` may be meant to fail."""
    nodes = [tree]
    for node in nodes:
        yield node
        if not isinstance(node, ast.Try):
            nodes += ast.iter_child_nodes(node)


def imports_of(command: list[str]) -> list[str]:
    """The import statements of a case's script, also those in its functions."""
    if command[:1] == ["-m"]:
        return [] if "." not in command[1] else [f"import {command[1]}"]
    try:
        tree = ast.parse(Path(command[0]).read_bytes() if command else "")
    except (OSError, SyntaxError, ValueError):  # A command, or a script for a newer Python.
        return []
    statements = []
    for node in _unguarded(tree):
        if isinstance(node, ast.Import):
            statements += [f"import {alias.name}" for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            statements.append(ast.unparse(node))
    return statements


def _module_of(statement: str) -> str:
    return statement.split()[1]


@dataclass(frozen=True)
class UndeclaredSearch:
    environment: Environment
    candidates: list[Candidate]
    platform: Collection[str]
    """Inherited packages that nothing asked for. A vendor's are often on no index, and cannot be declared."""
    python: Callable[[list[str]], Outcome]
    folder: Path

    def _run(self, script: str, *words: str) -> None:
        outcome = self.python([str(shutil.copy(SCRIPTS / script, self.folder)), *words])
        if outcome.exit_code:
            said = " ".join(outcome.tail(1)) or f"exit code {outcome.exit_code}"
            raise RunnerError(f"The search for undeclared dependencies failed: {said}.", "Run again.")

    def _requirements(self, installed: Base, name: str, extra: str) -> Iterator[tuple[str, str]]:
        """What a package with one extra requires, each with one of its own extras."""
        package = installed.installed.get(name)
        version = installed.python.split(".")
        facts = {"python_full_version": installed.python, "python_version": ".".join(version[:2])}
        forks = {
            canonicalize_name(old): Requirement(new).name for old, new in self.environment.replaces.items()
        }
        for line in package.requires if package else ():
            with suppress(InvalidRequirement):
                requirement = Requirement(line)
                if not requirement.marker or requirement.marker.evaluate(facts | {"extra": extra}):
                    project = forks.get(canonicalize_name(requirement.name), requirement.name)
                    yield from ((canonicalize_name(project), one) for one in ("", *requirement.extras))

    def _hidden(self, installed: Base, roots: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
        """The packages that installing these, with their extras, would not bring; each with its modules."""
        pending = [(name, extra) for name, extras in roots.items() for extra in ("", *extras)]
        reached = set()
        while pending:
            if (step := pending.pop()) not in reached:
                reached.add(step)
                pending += self._requirements(installed, *step)
        names = {name for name, _ in reached}.union(self.platform)
        packages = installed.installed.values()
        # A namespace such as nvidia is shared by several.
        kept = {module for package in packages if package.name in names for module in package.modules}
        return {one.name: sorted(set(one.modules) - kept) for one in packages if one.name not in names}

    def _failure(self, hidden: dict[str, list[str]], statements: list[str]) -> _Failure | None:
        order, result = self.folder / "order.json", self.folder / "failure.json"
        write_atomically(order, json.dumps({"hidden": hidden, "statements": statements}))
        result.unlink(missing_ok=True)
        self._run("import_without.py", str(order), str(result))
        return _Failure.model_validate_json(read_regular(result)) if result.exists() else None

    def _needed(
        self, installed: Base, extras: Mapping[str, Collection[str]], statements: list[str]
    ) -> _Failure | None:
        """The first package whose absence alone breaks a statement."""
        roots: dict[str, Collection[str]] = {
            canonicalize_name(name): () for name in self.environment.undeclared
        }
        roots |= {wheel.name: extras.get(wheel.name, ()) for wheel in self.candidates}
        found = None
        while statements and (hidden := self._hidden(installed, roots)):
            failure = self._failure(hidden, statements)
            if failure is None:
                return found
            if failure.package is None or (found and found.statement != failure.statement):
                return found
            # If the error stays the same, the package that was brought back last was not its cause.
            if found is None or found.error == failure.error:
                found = failure
            roots[failure.package] = ()
        # With nothing left to hide, a statement that still fails does so for another reason.
        return found if found and not self._failure({}, [found.statement]) else None

    def search(self, extras: Mapping[str, Collection[str]], used: Iterable[str]) -> ImportResult | None:
        """`used` are import statements of the cases. What these need may be declared in any extra."""
        self._run("describe.py", str(self.folder / "installed.json"))
        installed = Base.model_validate_json(read_regular(self.folder / "installed.json"))
        modules = [module for wheel in self.candidates for module in wheel.modules]
        plain = [f"import {module}" for module in modules]
        deeper = [one for one in dict.fromkeys(used) if _module_of(one).partition(".")[0] in modules]
        every_extra = {wheel.name: wheel.extras for wheel in self.candidates}
        failure = self._needed(installed, extras, plain) or self._needed(
            installed, every_extra, [statement for statement in deeper if statement not in plain]
        )
        if failure is None:
            return None
        error = (
            f"it needs {failure.package}, which no candidate declares, and without which users get "
            f"'{failure.error[:200]}'. Add it to the wheel's dependencies or, if users are to install it "
            "themselves, to 'undeclared' under 'environment'"
        )
        return ImportResult(module=_module_of(failure.statement), error=error)
