"""A new process: the plain model, then the saved adapter on top of it, then the two merged."""

import json
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from . import routing, wire
from .blame import as_own, candidates_in, lacks_memory
from .job import Job
from .observers.setup import describe_lora
from .outputs import call, classifier_in
from .recorder import Recorder, describe
from .reference.layers import TRAINERS
from .reference.recording import CannotRebuildError
from .reference.streaming import Streamed
from .reference.weights import Files
from .tensors import norm, ratio, relative_error

_ROOM = 0.6
"""The share of the free memory that a whole model may take. Loading and merging need the rest."""


def _free_bytes(device: str) -> int:
    if device == "cuda":
        return sum(torch.cuda.mem_get_info(at)[0] for at in range(torch.cuda.device_count()))
    free = int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024
    with suppress(OSError, ValueError):  # A container's own limit.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def _saved_config(job: Job) -> dict[str, Any]:
    with suppress(OSError, ValueError):  # peft will say what is wrong with it.
        return dict(json.loads(Path(job.output, "adapter_config.json").read_bytes()))
    return {}


@contextmanager
def _declining() -> Iterator[None]:
    """That a model will not run layer by layer on a CPU says nothing of the wheel."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or lacks_memory(error):
            raise
        raise CannotRebuildError(f"reading it a layer at a time fails ({describe(error)[:300]})") from error


@contextmanager
def _setting_up_the_reference(job: Job) -> Iterator[None]:
    """Loading the plain model is the probe's own work, unless a candidate's code raises."""
    try:
        yield
    except Exception as error:
        if not candidates_in(error, job.candidate_files):
            as_own(error)
        raise


def _plain_model(job: Job, kept: dict[str, Any], recorder: Recorder) -> tuple[Any, Streamed | None]:
    files, remote = Files(Path(job.model)), bool(job.args.get("trust_remote_code"))
    fits = files.index.elements * kept["weights"].itemsize < _ROOM * _free_bytes(job.device)
    # KT reads quantised experts by itself, so transformers may lack the library that loading them needs.
    if not fits or (files.quantised and kept["own_reader"]):
        saved = _saved_config(job)
        if kept["score"] is not None:
            raise CannotRebuildError("it is a classifier")
        if saved.get("init_lora_weights", True) not in (True, False, "gaussian"):
            raise CannotRebuildError("loading this adapter rewrites all of it")
        torch.cuda.is_available = lambda: False  # Or a model's code would choose kernels for the GPU.
        with _declining():
            streamed = Streamed(
                files, kept["weights"], saved.get("modules_to_save") or (), recorder.beat, remote=remote
            )
        return streamed.model, streamed
    options = {"torch_dtype": kept["weights"], "trust_remote_code": remote}
    if job.device == "cuda":
        options["device_map"] = "auto"
    if kept["weights"] == torch.float32 and kept["autocast"] is None:
        # Another attention kernel than the trainer's, where the precision lets the two be compared.
        options["attn_implementation"] = "eager"
    if kept["score"] is None:
        return AutoModelForCausalLM.from_pretrained(job.model, **options).eval(), None
    classifier = AutoModelForSequenceClassification.from_pretrained(
        job.model, num_labels=len(kept["score"]), **options
    )
    classifier.config.get_text_config().pad_token_id = 0  # For the pooling, which is not compared.
    if job.model != job.output:
        classifier.score.weight.data.copy_(kept["score"])
    return classifier.eval(), None


def _with_adapter(job: Job, model: torch.nn.Module, routers: list[str]) -> torch.nn.Module:
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(job.output)
    if routers:
        # KT made linear layers of them. In the plain model, the same factors adapt a bare weight.
        config.exclude_modules = routers
        config.target_parameters = [f"{router}.weight" for router in routers]
        config.lora_dropout = 0.0  # peft refuses it there, and it is idle in evaluation mode.
    adapted = PeftModel.from_pretrained(model, job.output, config=config).eval()
    for wrapper in (module for module in adapted.modules() if routers and hasattr(module, "parameter_name")):
        # peft's wrapper hides a router's bias from the layer that reads it.
        vars(wrapper).update(wrapper.get_base_layer().named_buffers(recurse=False))
    return adapted


def _is_ours(error: Exception) -> bool:
    """Holding a second model is the probe's doing, so a lack of room for it says nothing of the wheel."""
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return lacks_memory(error) or raised_in.is_relative_to(Path(__file__).parent)


def measure_reload(job: Job, recorder: Recorder) -> None:
    kept = torch.load(Path(job.kept) / "logits.pt", weights_only=False)
    job = replace(job, output=kept["folder"])

    def logits(model: torch.nn.Module, like: str = "trained") -> torch.Tensor:
        recorder.beat()
        found, device = [], model.device
        ties = routing.repeated(
            kept["choices"][like], routing.close_call(kept["autocast"] or kept["weights"])
        )
        with (
            ties,
            torch.no_grad(),
            torch.autocast(device.type, kept["autocast"], kept["autocast"] is not None),
        ):
            for sample in kept["samples"]:
                inputs = {key: value.to(device) for key, value in sample.items()}
                own = call(model, classifier_in(model), (), inputs | {"use_cache": False}).logits
                found.append(own.float().cpu()[sample["attention_mask"].bool()])
        return torch.cat(found)

    def compare(found: torch.Tensor) -> tuple[float, float]:
        # Comparing what the adapter adds keeps a difference between the two bases out of the result.
        error = norm([found - trained if kept["own_start"] else (found - plain) - (trained - initial)])
        return relative_error(found, plain), ratio(error, norm([trained]))

    stage = None
    try:
        recorder.beat("loading the plain model")
        with _setting_up_the_reference(job):
            model, streamed = _plain_model(job, kept, recorder)
            with _declining() if streamed else nullcontext():
                plain = logits(model, like="initial")
        # A trainer may pad the vocabulary.
        initial, trained = (kept[name][:, : plain.shape[1]] for name in ("initial", "trained"))
        facts = wire.Reload(
            trainer_modules=[name for name in TRAINERS if name in sys.modules],
            reference_error=relative_error(initial, plain),
            effect=relative_error(trained, initial),
            streamed=streamed is not None,
            own_start=kept["own_start"],
        )
        recorder.write(reload=facts)
        if not kept["adapter"]:
            return
        stage = "reload"
        recorder.beat("loading the adapter")
        if kept["trains_weights"]:
            del model, streamed
            facts.reloaded_effect, facts.reload_error = compare(
                logits(_plain_model(replace(job, model=job.output), kept, recorder)[0])
            )
            return
        model = _with_adapter(job, model, kept["routers"])
        facts.scalings = lora.scalings if (lora := describe_lora(model)) else None
        facts.reloaded_effect, facts.reload_error = compare(logits(model))
        if job.merge and kept["own_start"] != "prompt learning":
            stage = "merge"
            if streamed:
                streamed.merge()
            facts.merged_effect, facts.merge_error = compare(
                logits(model if streamed else model.merge_and_unload())
            )
    except CannotRebuildError as error:
        recorder.write(reload_declined=str(error))
    except Exception as error:
        if _is_ours(error):
            as_own(error)
            raise
        if stage is None:
            raise
        recorder.facts.errors[stage] = describe(error)
