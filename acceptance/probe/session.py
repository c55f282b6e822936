"""One rank's life: watch, train, measure."""

import gc
import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .blame import NotUnderstoodError, candidates_in, files_in, is_own, own_work
from .compiling import prepare_compiling
from .editing import apply_edit
from .following import start_again_as_launcher
from .job import IMPORTS, Job
from .observers.lines import Lines
from .observers.usage import Usage
from .patching import Imports, before
from .peers import PeerError, Peers
from .recipes.hub_kernels import watch_hub_kernels
from .recipes.zero import prepare_zero
from .recorder import Recorder, describe
from .user_files import UserFiles
from .warm.listing import listed_in

if TYPE_CHECKING:
    from .analyses.replayer import Replayer
    from .observers.training import Training

_ABANDONED_EXIT = 71
_PATIENCE_SECONDS = 10


def _train(job: Job, recorder: Recorder, is_midway: Callable[[], bool]) -> None:
    recipe = importlib.import_module(f".recipes.{job.recipe}", __package__)
    gc.freeze()  # What the imports made stays for good; scanning it would slow training and the exit.
    recorder.heartbeat("loading")
    try:
        recipe.train(job)
    except SystemExit as ending:
        if ending.code or job.recipe != "script" or is_midway():
            raise


def _may_go_on(replayer: "Replayer", name: str) -> bool:
    """After an analysis. If it failed on this rank alone, the others may be waiting in a collective."""
    facts = replayer.recorder.facts
    peers = replayer.peers
    impatient = replayer.collective and (name in facts.errors or name in facts.unmeasured)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    peers.begin(f"after-{name}")
    try:
        spoilt = peers.gather(replayer.interrupted, lambda _rank: impatient and time.monotonic() > deadline)
    except PeerError:
        replayer.recorder.write()
        sys.stderr.flush()
        os._exit(_ABANDONED_EXIT)  # The launcher then ends them.
    return not (replayer.collective and any(spoilt))


def _run_analysis(replayer: "Replayer", name: str) -> None:
    from .analyses.registry import ANALYSES

    recorder = replayer.recorder
    recorder.heartbeat(f"checking {name}")
    replayer.peers.begin(name)
    try:
        ANALYSES[name].ensure_possible(replayer)
        setattr(recorder.facts, name, ANALYSES[name].measure(replayer))
    except NotUnderstoodError as error:
        recorder.facts.unmeasured[name] = str(error)
    except Exception as error:
        traceback.print_exc()
        recorder.facts.errors[name] = describe(error)
    recorder.write()


@own_work
def _analyse(job: Job, recorder: Recorder, peers: Peers, training: "Training") -> None:
    from .analyses.registry import in_order
    from .analyses.replayer import Replayer

    peers.catch_up(job.output)
    record = training.finish()
    if record is None:
        return
    replayer = Replayer(job, recorder, peers, record)
    errors = recorder.facts.errors
    due = in_order(job.analyses)
    for position, name in enumerate(due, 1):
        _run_analysis(replayer, name)
        if not _may_go_on(replayer, name):
            # A sharded model that was left in the middle of a pass would give wrong results, or hang.
            errors |= dict.fromkeys(due[position:], errors.get(name, f"PeerError: '{name}' failed"))
            break
    # A rank that left now would look dead to one that is still reading its last message.
    peers.begin("analysed")
    peers.gather(None)


def _observe(job: Job, recorder: Recorder, imports: Imports) -> None:
    from .observers.training import Training

    prepare_compiling(imports)
    peers = Peers(job)
    usage = Usage(job)
    training = Training(job, recorder, peers, imports)
    imports.after(
        "torch.distributed.launcher.api",
        lambda api: before(api, "launch_agent", lambda *_args, **_kwargs: start_again_as_launcher(job)),
    )
    lines = Lines(job) if job.lists_lines else None
    if lines:
        imports.observers.append(lines.importing)
        lines.start()
    usage.start()
    try:
        _train(job, recorder, training.is_midway)
    finally:
        if lines:
            lines.stop()
        recorder.facts.usage = usage.stop()
        training.note_leftovers()
    if recorder.is_bystander:
        return
    recorder.write(state="trained")
    recorder.heartbeat("waiting for the other ranks")
    peers.begin("trained")
    try:
        peers.gather(None, give_up=lambda rank: peers.batches_of(rank) > recorder.batches)
    except PeerError as error:
        raise PeerError(f"this rank stopped training, and {error}") from None
    with recorder.own_stage("analysing"):
        _analyse(job, recorder, peers, training)
    training.process_group.release()


def _time(job: Job, recorder: Recorder) -> None:
    from .observers.meter import Meter

    meter = Meter(job, recorder)
    _train(job, recorder, lambda: False)
    recorder.write(perf=None if recorder.is_bystander else meter.report())


def _is_the_recipes(job: Job, recorder: Recorder, error: BaseException) -> bool:
    """Whether a built-in recipe failed in its own code, or before any candidate's code had run."""
    if job.recipe == "script" or job.serve or job.stamp["phase"] == "reload":
        return False
    if not isinstance(error, Exception) or candidates_in(error, job.candidate_files):
        return False
    innermost = Path(list(files_in(error))[-1])
    usage = recorder.facts.usage
    return (usage is not None and not usage.ran) or innermost.is_relative_to(
        Path(__file__).with_name("recipes")
    )


def _do_the_launch(job: Job, recorder: Recorder, imports: Imports) -> None:
    started = int(os.environ.get("WORLD_SIZE", "1"))
    if job.starts_ranks and started != job.world_size:
        raise RuntimeError(f"the command started {started} rank(s), and the case has {job.world_size}")
    if job.stamp["phase"] == "reload":
        from .reload import measure_reload

        usage = Usage(job)
        usage.start()
        with recorder.own_stage():
            measure_reload(job, recorder)
        recorder.facts.usage = usage.stop()
    elif job.stamp["phase"] == "layers":
        from .reference.layers import compare_layers

        with recorder.own_stage("analysing"):
            recorder.write(layers=compare_layers(job, recorder))
    elif job.serve:
        from .serving.client import ask_server

        ask_server(job, job.serve, recorder)
    elif job.warm_up is not None:
        _time(job, recorder)
    elif job.is_a_command:
        _train(job, recorder, lambda: False)
    else:
        _observe(job, recorder, imports)


def run_rank(job: Job) -> None:
    recorder = Recorder(job)
    recorder.write()
    recorder.heartbeat()
    imports = Imports()
    if job.edit:
        apply_edit(*job.edit)
    if not job.followed:
        imports.observers.append(partial(listed_in, job.rank_file(IMPORTS)))
    Path(job.output).mkdir(parents=True, exist_ok=True)
    user_files = UserFiles(job)
    user_files.watch()
    prepare_zero(job, imports)
    watch_hub_kernels(imports)
    try:
        _do_the_launch(job, recorder, imports)
    except BaseException as error:
        recorder.note_failure(error, user_files.explain(error))
        if is_own(error) or _is_the_recipes(job, recorder, error):
            recorder.note_own("failed")
        recorder.note_end(exited=isinstance(error, SystemExit) and isinstance(error.code, int))
        raise
    recorder.write(state="finished")
    recorder.note_end("exiting")
