"""A new process: the plain model, then the saved adapter on top of it, then the two merged."""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from . import routing
from .job import Job
from .observers.setup import describe_lora
from .recorder import Recorder, describe
from .tensors import norm, ratio, relative_error

_TRAINERS = ("trl", "llamafactory")


def _plain_model(job: Job, kept: dict[str, Any]) -> Any:
    options = {"torch_dtype": kept["weights"], "trust_remote_code": bool(job.args.get("trust_remote_code"))}
    if job.device == "cuda":
        options["device_map"] = "auto"
    if kept["weights"] == torch.float32 and kept["autocast"] is None:
        # Another attention kernel than the trainer's, where the precision lets the two be compared.
        options["attn_implementation"] = "eager"
    return AutoModelForCausalLM.from_pretrained(job.model, **options).eval()


def measure_reload(job: Job, recorder: Recorder) -> None:
    kept = torch.load(Path(job.kept) / "logits.pt", weights_only=False)

    def logits(model: Any, like: str = "trained") -> torch.Tensor:
        recorder.beat()
        found = []
        ties = routing.repeated(
            kept["choices"][like], routing.close_call(kept["autocast"] or kept["weights"])
        )
        with (
            ties,
            torch.no_grad(),
            torch.autocast(job.device, kept["autocast"], kept["autocast"] is not None),
        ):
            for sample in kept["samples"]:
                inputs = {key: value.to(model.device) for key, value in sample.items()}
                found.append(model(**inputs).logits.float().cpu()[sample["attention_mask"].bool()])
        return torch.cat(found)

    recorder.beat("loading the plain model")
    model = _plain_model(job, kept)
    plain = logits(model, like="initial")
    # A trainer may pad the vocabulary.
    initial, trained = (kept[name][:, : plain.shape[1]] for name in ("initial", "trained"))
    facts: dict[str, Any] = {
        "trainer_modules": [name for name in _TRAINERS if name in sys.modules],
        "reference_error": relative_error(initial, plain),
        "effect": relative_error(trained, initial),
    }
    recorder.write(reload=facts)

    def compare(found: torch.Tensor) -> tuple[float, float]:
        # Comparing what the adapter adds keeps a difference between the two bases out of the result.
        error = norm([(found - plain) - (trained - initial)])
        return relative_error(found, plain), ratio(error, norm([trained]))

    if not kept["adapter"]:
        return
    stage = "reload"
    try:
        from peft import PeftModel

        recorder.beat("loading the adapter")
        model = PeftModel.from_pretrained(model, job.output).eval()
        facts["scalings"] = (describe_lora(model) or {}).get("scalings")
        facts["reloaded_effect"], facts["reload_error"] = compare(logits(model))
        if job.merge:
            stage = "merge"
            facts["merged_effect"], facts["merge_error"] = compare(logits(model.merge_and_unload()))
    except Exception as error:
        recorder.facts["errors"][stage] = describe(error)
