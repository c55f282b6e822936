"""Follows a command into the Python processes that it starts, since any of them may train."""

import os
import sys
from pathlib import Path

from .job import STARTS_RANKS, Job
from .leased import remember_what_is_given

IN_RANK = "TRAIN_ACCEPTANCE_IN_RANK"
_FOLLOW = "TRAIN_ACCEPTANCE_FOLLOW"
# Python runs only the first sitecustomize on its path, so this one goes on to the next.
_HOOK = """import os, sys
words = sys.orig_argv[len(sys.orig_argv) - len(sys.argv):] if sys.prefix == {prefix!r} else ["-c"]
ranked = {in_rank!r} in os.environ or "LOCAL_RANK" in os.environ
if ranked and os.environ.get({follow!r}) and sys.argv[0] not in ("", "-", "-c", {entry!r}):
    if words[0] != "-c" and "/torch/_" not in words[0]:
        module = ["-m"] if sys.argv[0] == "-m" else []
        flags = [word for word in sys.orig_argv[1 : -len(words)] if word != "-m"]
        os.execv(sys.executable, [sys.executable, *flags, {entry!r}, {job!r}, *module, *words])
sys.path.remove(os.path.dirname(__file__))
own = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ModuleNotFoundError as error:
    if error.name != "sitecustomize":
        raise
    sys.modules["sitecustomize"] = own
"""


def follow(job: Job) -> None:
    """From now on, a Python file or module that is started in a rank runs under the probe."""
    if os.environ.get(_FOLLOW):
        return
    remember_what_is_given()
    folder = job.rank_file("hook")
    folder.mkdir(exist_ok=True)
    places = {"entry": str(Path(__file__).parents[1] / "start_rank.py"), "job": f"{job.folder}/job.json"}
    hook = _HOOK.format(prefix=sys.prefix, in_rank=IN_RANK, follow=_FOLLOW, **places)
    (folder / "sitecustomize.py").write_text(hook, encoding="utf-8")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    os.environ.update({_FOLLOW: "1", "PYTHONPATH": path})


def stop_following() -> None:
    os.environ.pop(_FOLLOW, None)


def start_again_as_launcher(job: Job) -> None:
    """For a command that turns out to start ranks of its own. The controller then starts it once."""
    if not job.starts_ranks:
        Path(job.folder, STARTS_RANKS).touch()
        os._exit(1)
