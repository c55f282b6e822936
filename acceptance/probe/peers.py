"""How the probes of one launch talk to each other.

They use files, never the trainer's process group: that group may be the very thing that is broken,
and a collective slipped in among the trainer's own could reorder them.
"""

import json
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .job import Job, replace_file
from .late_files import await_files, list_files, look_again, newest


class PeerError(Exception):
    """Another rank will never answer."""


class Peers:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._folder = Path(job.folder) / "peers"
        self._folder.mkdir(exist_ok=True)
        self._delay = job.file_delay if job.nodes > 1 else 0
        self._topic = ""
        self._round = 0
        self._sent: list[Path] = []

    def begin(self, topic: str) -> None:
        """Ends one series of exchanges and starts the next. A rank still waiting in the old one gives up."""
        (self._folder / f"{self._topic}.ended-{self._job.rank}").touch()
        self._topic = topic
        self._round = 0
        self._sent = []

    def batches_of(self, rank: int) -> int:
        try:
            return int(json.loads(self._job.rank_file("progress", rank).read_bytes())["batches"])
        except OSError:  # Another node has just replaced it.
            return 0

    def _receive(self, rank: int, give_up: Callable[[int], bool]) -> Any:
        message = self._folder / f"{self._topic}.{self._round}-{rank}"
        endings = (self._job.rank_file("exit", rank), self._folder / f"{self._topic}.ended-{rank}")
        pause = 0.0002
        while not message.exists():
            if any(path.exists() for path in endings) or give_up(rank):
                # From another node, the news of its end may come before its last message.
                if await_files({str(message): (0, 0)}, self._delay):
                    raise PeerError(f"rank {rank} did not take part in '{self._topic}'")
                break
            time.sleep(pause)
            pause = min(pause * 1.2, 0.02)
            if self._job.nodes > 1:
                look_again(self._folder)
        return pickle.loads(message.read_bytes())

    def gather(self, value: Any, give_up: Callable[[int], bool] = lambda _rank: False) -> list[Any]:
        """Every rank's value, in rank order."""
        if self._job.world_size == 1:
            return [value]
        self._round += 1
        self._sent.append(self._folder / f"{self._topic}.{self._round}-{self._job.rank}")
        replace_file(self._sent[-1], pickle.dumps(value))
        values = [
            value if rank == self._job.rank else self._receive(rank, give_up)
            for rank in range(self._job.world_size)
        ]
        if len(self._sent) > 1:  # All ranks have reached this round, so all have read the one before.
            self._sent.pop(0).unlink()
        return values

    def catch_up(self, folder: str | Path) -> None:
        """Waits until this rank sees all that the others have written there."""
        if self._job.nodes == 1:
            return
        listing = newest(entry for files in self.gather(list_files(folder)) for entry in files.items())
        if lacking := await_files(listing, self._job.file_delay):
            raise PeerError(f"another node wrote {lacking[0]}, which does not show on this one")

    def share_of(self, work: list[str]) -> list[str]:
        """This rank's part of a list that all ranks have."""
        return work[self._job.rank :: self._job.world_size]

    def total(self, value: float) -> float:
        return float(sum(self.gather(value)))
