"""Has an environment's own transformers build the tiny models that its cases ask for."""

import json
import shutil

from acceptance.environment.runtime import Runtime
from acceptance.errors import RunnerError, UsageError
from acceptance.pipeline.jobs import ReadyCase
from acceptance.pipeline.journal import Journal
from acceptance.pipeline.workspace import PROBE_PACKAGE, install_probe
from acceptance.planning.models import ensure_trainable, facts_of
from acceptance.scheduling.leases import Lease
from acceptance.storage import read_regular

_SECONDS_EACH = 60


def _take(ready: ReadyCase, result: dict[str, list[str]]) -> None:
    name = ready.plan.settings.model
    if "nearest" in result:
        nearest = " or ".join(f"'tiny:{kind}'" for kind in result["nearest"])
        raise UsageError(
            f"cases.{ready.plan.name}.model: unknown model {name!r}. The environment's transformers has no "
            "language model of that type.",
            f"Did you mean {nearest}?" if nearest else "Name a model_type, like tiny:mixtral.",
        )
    if "refused" in result:
        raise RunnerError(
            f"There can be no {name} with the environment's transformers: {result['refused']}.",
            "Name a real model of that family, or tiny: and its name.",
        )
    ready.plan.model = facts_of(ready.model, ready.plan.settings)
    ensure_trainable(ready.plan)


def build_tiny_models(cases: list[ReadyCase], runtime: Runtime, timeout: float, journal: Journal) -> None:
    """In one process, which takes no GPU. A case whose model cannot be built gets its trouble."""
    home, orders = runtime.new_home(), []
    install_probe(home)
    for at, ready in enumerate(cases):
        folder = shutil.copytree(ready.model, home / f"model-{at}")
        orders.append((ready.order or {}) | {"folder": str(folder), "result": f"{folder}.json"})
    (home / "orders.json").write_text(json.dumps(orders), encoding="utf-8")
    words = ["-m", f"{PROBE_PACKAGE}.tiny.building", "orders.json"]
    outcome = runtime.python(home, Lease(), timeout + _SECONDS_EACH * len(cases), words)
    for at, ready in enumerate(cases):
        with journal.attempt(ready.plan):
            if not (result := home / f"model-{at}.json").exists():
                raise RunnerError(f"Building {ready.plan.settings.model} failed: {' '.join(outcome.tail(1))}")
            for path in (path for path in (home / f"model-{at}").iterdir() if not path.is_symlink()):
                shutil.move(path, ready.model / path.name)
            _take(ready, json.loads(read_regular(result)))
