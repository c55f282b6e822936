"""A new process: the reference model, then the saved adapter on top of it, then the two merged."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch

from . import routing, wire
from .blame import as_own, candidates_in, lacks_memory
from .job import Job
from .recorder import Recorder, describe
from .reference import models
from .reference.kept import AFTER_AN_IMAGE, KeptLogits, at_text, logits_file
from .reference.recording import CannotRebuildError
from .reference.streaming import Streamed
from .reference.weights import Files
from .subject.architecture import Reference
from .subject.batch import Batch, Call
from .subject.finding import adapters_of, architecture_of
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
    """Loading the reference is the probe's own work, unless a candidate's code raises."""
    try:
        yield
    except Exception as error:
        if not candidates_in(error, job.candidate_files):
            as_own(error)
        raise


def _is_ours(error: Exception) -> bool:
    """Holding a second model is the probe's doing, so a lack of room for it says nothing of the wheel."""
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return lacks_memory(error) or raised_in.is_relative_to(Path(__file__).parent)


class _Reloading:
    _model: torch.nn.Module
    _reference_logits: torch.Tensor

    def __init__(self, job: Job, recorder: Recorder) -> None:
        self.stage: str | None = None
        """Under which an error is the saved files' fault."""
        self._job = job
        self._recorder = recorder
        self._kept: KeptLogits = torch.load(logits_file(job.kept), weights_only=False)
        self._streamed: Streamed | None = None

    def _load(self, folder: str) -> None:
        kept = self._kept
        files = Files(Path(folder))
        fits = files.index.elements * kept.dtype.itemsize < _ROOM * _free_bytes(self._job.device)
        # Kernels read quantised experts by themselves, so the library that loading them needs may be absent.
        if fits and not (files.quantised and kept.has_kernels):
            self._model = models.load_model(self._job, folder, kept)
            return
        if not kept.reference.is_causal:
            raise CannotRebuildError("only a causal model can be read a layer at a time")
        copied = models.modules_that_an_adapter_copies(kept.folder)
        torch.cuda.is_available = lambda: False  # Or a model's code would choose kernels for the GPU.
        with_tower = models.class_with_tower(kept.reference)
        reference = Reference(with_tower, remote=models.trusts_model_code(self._job) and not with_tower)
        with _declining():
            self._streamed = Streamed(
                files, kept.dtype, copied, self._recorder.heartbeat, reference=reference
            )
        self._model = self._streamed.model

    def _logits(self, choices: routing.Choices) -> torch.Tensor:
        self._recorder.heartbeat()
        kept = self._kept
        device = self._model.device
        architecture = architecture_of(self._model, self._job)
        samples = [architecture.sample(Batch(Call((), {}), ids), ids, mask) for ids, mask in kept.samples]
        logits = []
        with (
            routing.repeated(choices, routing.close_call(kept.autocast or kept.dtype)),
            torch.no_grad(),
            torch.autocast(device.type, kept.autocast, enabled=kept.autocast is not None),
        ):
            for sample in samples:
                call = sample.call.changed(lambda tensor: tensor.to(device))
                logits.append(architecture.run(call, sample).logits.float().cpu())
            if kept.with_image and not self._streamed:  # A streamed model has no tower.
                call = kept.with_image.changed(lambda tensor: tensor.to(device))
                logits.append(
                    architecture.run(call, architecture.read_call(call))
                    .logits[0, -AFTER_AN_IMAGE:]
                    .float()
                    .cpu()
                )
        return at_text(logits, samples, kept.positions)

    def _trainers(self, logits: torch.Tensor) -> torch.Tensor:
        """A trainer may pad the vocabulary."""
        return logits[: len(self._reference_logits), : self._reference_logits.shape[1]]

    def _effect_and_error(self) -> tuple[float, float]:
        """Returns how far the loaded files move the logits, and how far that is from what training did."""
        found = self._logits(self._kept.trained_choices)
        trained = self._trainers(self._kept.trained)
        if self._kept.own_start:
            gap = found - trained
        else:
            # Comparing what the adapter adds keeps a difference between the two bases out of the result.
            gap = (found - self._reference_logits) - (trained - self._trainers(self._kept.initial))
        return relative_error(found, self._reference_logits), ratio(norm([gap]), norm([trained]))

    def compare_reference(self) -> wire.Reload:
        self._recorder.heartbeat("loading the reference model")
        with _setting_up_the_reference(self._job):
            self._load(self._job.model)
            with _declining() if self._streamed else nullcontext():
                self._reference_logits = self._logits(self._kept.initial_choices)
        initial = self._trainers(self._kept.initial)
        return wire.Reload(
            trainer_modules=models.imported_trainers(),
            reference_error=relative_error(initial, self._reference_logits),
            effect=relative_error(self._trainers(self._kept.trained), initial),
            streamed=self._streamed is not None,
            own_start=self._kept.own_start,
        )

    def compare_saved(self, facts: wire.Reload) -> None:
        kept = self._kept
        if not kept.is_loadable:
            return
        self.stage = "reload"
        self._recorder.heartbeat("loading the adapter")
        if kept.trains_weights:
            del self._model
            self._streamed = None
            self._load(kept.folder)
            facts.reloaded_effect, facts.reload_error = self._effect_and_error()
            return
        self._model = models.load_adapter(self._model, kept.folder, kept.routers)
        adapters = adapters_of(architecture_of(self._model, self._job), list(self._model.named_modules()))
        lora = adapters.lora()
        facts.scalings = lora.scalings if lora else None
        facts.reloaded_effect, facts.reload_error = self._effect_and_error()
        if not self._job.merge or adapters.adds_tokens:
            return
        self.stage = "merge"
        if self._streamed:
            self._streamed.merge()
        else:
            self._model = models.merge_adapter(self._model)
        facts.merged_effect, facts.merge_error = self._effect_and_error()


def measure_reload(job: Job, recorder: Recorder) -> None:
    if not models.can_load_models():
        recorder.facts.unmeasured["reload"] = (
            "The reference model is loaded with transformers, which is not installed. "
            "Add it to environment.requirements, or use 'depth: standard'."
        )
        return
    reloading = _Reloading(job, recorder)
    try:
        facts = reloading.compare_reference()
        recorder.write(reload=facts)
        reloading.compare_saved(facts)
    except CannotRebuildError as error:
        recorder.write(reload_declined=str(error))
    except Exception as error:
        if _is_ours(error):
            as_own(error)
            raise
        if reloading.stage is None:
            raise
        recorder.facts.errors[reloading.stage] = describe(error)
