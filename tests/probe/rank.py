"""A case's launches, each run as one rank in this process."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from unittest.mock import patch

from acceptance.checks.applicability import wanted
from acceptance.contracts.plan import CasePlan, DataFacts, Settings
from acceptance.contracts.rank import RankEvidence
from acceptance.pipeline.asking import asked_of_the_probe
from acceptance.planning import builtin_data
from acceptance.planning.case_rows import in_form_of
from acceptance.planning.data_file import as_json_lines
from acceptance.probe.observers import checkpoints
from acceptance.probe.session import run_rank
from acceptance.recipes import expect, stated
from tests.probe.conftest import as_a_new_process
from tests.probe.harness import make_job, tiny


class Stopped(BaseException):
    """In the place of a rank's end."""


def stop(*_):
    raise Stopped


class Case:
    def __init__(self, folder, model="llama", built=None, **keys):
        """`built` makes a model in a folder, in the place of the tiny one."""
        given = stated(Settings.model_validate({"model": f"tiny:{model}", "device": "cpu"} | keys))
        data = DataFacts(sha256="", rows=0, labelled=keys.get("head", "").endswith("classification"))
        self.plan = CasePlan(
            name="a",
            settings=given.settings,
            policy={},
            args=given.args,
            lora=given.lora,
            data=data,
            environment="a",
            rerun="",
        )
        self.folder, files = folder, {}
        for name, rows in (
            ("data", builtin_data.training_rows(10)),
            ("holdout", builtin_data.holdout_rows()),
        ):
            files[name] = str(folder / f"{name}.jsonl")
            Path(files[name]).write_text(as_json_lines(in_form_of(given.settings, rows)))
        own = {
            "recipe": given.settings.recipe,
            "args": given.args,
            "lora": given.lora,
            "script": given.settings.script,
            "script_file": given.settings.script and given.settings.script[0],
            "rewards": (given.settings.reward or ["built-in"]) * given.settings.trains_on_rollouts,
            "reference_loss": given.settings.reference_loss,
            **asked_of_the_probe(expect(self.plan)),
        }
        if built:
            built(folder / "model")
        else:
            tiny(model, folder / "model")
        self.job = make_job(folder / "model", folder, merge=True, **own, **files)

    def launch(self, phase="train", **keys):
        """Its rank file, as the judge reads it."""
        (folder := self.folder / "launches" / phase).mkdir(parents=True)
        output = self.job.output if phase in ("train", "reload") else str(folder / "saved")
        own = {"stamp": self.job.stamp | {"phase": phase}, "analyses": wanted(self.plan, phase)}
        job = replace(self.job, folder=str(folder), output=output, **own | keys)
        (folder / "job.json").write_text(json.dumps(asdict(job)))
        ends = patch.object(checkpoints, "time", wraps=checkpoints.time, sleep=stop), patch("os._exit", stop)
        with suppress(Stopped), ends[0], ends[1]:
            run_rank(job)
        as_a_new_process()
        return RankEvidence.model_validate_json(job.rank_file("json").read_bytes())
