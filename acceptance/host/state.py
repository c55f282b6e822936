"""`gpus`: each GPU's state, who holds it, and who waits."""

import time
from typing import Literal

from pydantic import BaseModel
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from acceptance.contracts.host import GpuLimits
from acceptance.reporting.text import inert
from acceptance.scheduling.inventory import Gpu, driver, inventory, is_for_ci
from acceptance.scheduling.lock_folder import Claim, LockFolder
from acceptance.scheduling.needs import gibibytes


class GpuState(BaseModel):
    index: int
    uuid: str
    name: str
    state: Literal["free", "busy", "leased", "unusable"]
    reason: str | None
    total_memory: int | None
    used_memory: int | None
    load: int | None
    processes: list[int]
    holder: Claim | None
    for_ci: bool


class HostState(BaseModel):
    gpus: list[GpuState]
    queue: list[Claim]


def _state(gpu: Gpu, gpus: list[Gpu], limits: GpuLimits, folder: LockFolder) -> GpuState:
    holder = folder.note(gpu.uuid) if gpu.uuid and folder.is_held(gpu.uuid) else None
    reason = gpu.why_busy(limits)
    return GpuState(
        index=gpu.index,
        uuid=gpu.uuid,
        name=gpu.name,
        state="unusable" if gpu.unusable else "leased" if holder else "busy" if reason else "free",
        reason=reason,
        total_memory=gpu.total,
        used_memory=gpu.used,
        load=gpu.load,
        processes=list(gpu.processes),
        holder=holder,
        for_ci=is_for_ci(gpu, gpus, limits),
    )


def host_state(limits: GpuLimits) -> HostState:
    folder = LockFolder()
    try:
        with driver():
            gpus = inventory(limits.for_people)
        return HostState(gpus=[_state(gpu, gpus, limits, folder) for gpu in gpus], queue=[*folder.waiters()])
    except OSError as error:
        raise folder.refusal(error) from None


def _for(claim: Claim) -> str:
    return f"{claim}, for {max(time.time() - claim.since, 0) / 60:.0f} min"


def show_state(console: Console, state: HostState) -> None:
    table = Table("GPU", "UUID", "Memory", "Load", "State", "Details", box=box.SIMPLE_HEAD, pad_edge=False)
    for gpu in state.gpus:
        memory = " of ".join(
            "?" if size is None else gibibytes(size) for size in (gpu.used_memory, gpu.total_memory)
        )
        remarks = [_for(gpu.holder) if gpu.holder else None, gpu.reason, None if gpu.for_ci else "not for CI"]
        details = "; ".join(filter(None, remarks))
        cells = (f"{gpu.index} {gpu.name}", gpu.uuid, memory, "?" if gpu.load is None else f"{gpu.load}%")
        table.add_row(*(Text(inert(cell)) for cell in (*cells, gpu.state, details)))
    for column in table.columns:
        column.overflow = "fold"
    console.print(table)
    lines = [f"{at}. {claim.count} GPU(s): {_for(claim)}" for at, claim in enumerate(state.queue, 1)]
    console.print(
        Text(inert("\n".join(["Waiting:", *lines]) if lines else "No one is waiting.")), soft_wrap=True
    )
