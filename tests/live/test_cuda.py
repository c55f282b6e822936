"""What a CPU cannot show: FSDP2 through Trainer, real leases, and 16-bit CUDA kernels."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from acceptance.contracts.host import GpuLimits
from acceptance.environment.variables import lease_variables
from acceptance.errors import RunnerError
from acceptance.scheduling.inventory import driver, inventory
from acceptance.scheduling.leases import Applicant, lease
from acceptance.scheduling.needs import Want, ensure_possible
from benchmarks.stacks import cases
from benchmarks.stacks.bare import BareStack
from benchmarks.stacks.wheels import LLAMAFACTORY, LLAMAFACTORY_STACK, TRANSFORMERS, small_wheel
from tests.conftest import checks_of, eventually, read

pytestmark = [pytest.mark.live, pytest.mark.cuda, pytest.mark.xdist_group("cuda")]

VARIANTS = {
    "fp32": {},
    "bf16": {"bf16": True, "gradient_checkpointing": True},
    "fp16": {"fp16": True, "max_grad_norm": 0.5},
}


def need(gpus):
    try:
        ensure_possible(Want(gpus), GpuLimits())
    except RunnerError as error:
        pytest.skip(str(error))


def test_the_real_driver_answers_every_query(tmp_path):
    need(1)
    gpus = json.loads(cases.command(tmp_path, "gpus", "--json").stdout)["gpus"]
    assert all(
        gpu["uuid"].startswith("GPU-") and gpu["total_memory"] and gpu["load"] is not None for gpu in gpus
    )


@pytest.fixture
def python(tmp_path):
    """One that has torch."""
    need(1)
    return os.environ.get("CUDA_TEST_PYTHON") or BareStack(tmp_path).python


@pytest.mark.parametrize("numbered", [False, True])
def test_torch_gets_the_leased_gpu_and_the_driver_shows_it_in_use(python, numbered):
    program = (
        "import torch; held = torch.ones(2**29, device='cuda');"
        "print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid, flush=True); input()"
    )
    with driver(), lease(Applicant("test", GpuLimits(), 600), "test", Want(1), print) as held:
        variables = os.environ | lease_variables(held, numbered=numbered)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([python, "-c", program], env=variables, **pipes) as job:
            count, uuid = job.stdout.readline().split()
            (gpu,) = (gpu for gpu in inventory(GpuLimits()) if gpu.uuid in held.gpus)
            job.communicate("\n")
    assert (count, gpu.uuid.endswith(uuid), gpu.used >= 2**31) == ("1", True, True)


WAITS_THEN_ALLOCATES = """
import pathlib, sys, time, torch
folder = pathlib.Path(sys.argv[1])
torch.ones(1, device="cuda")
(folder / "started").touch()
while not (folder / "go").exists():
    time.sleep(0.1)
time.sleep(2)  # The monitor looks twice a second.
torch.empty(torch.cuda.mem_get_info()[0] + 2**31, dtype=torch.uint8, device="cuda")
"""


@pytest.mark.parametrize("crowded", [False, True])
def test_running_out_of_memory_rejects_unless_a_stranger_is_on_the_gpu(python, tmp_path, crowded):
    (tmp_path / "train.py").write_text(WAITS_THEN_ALLOCATES)
    case = {"recipe": "script", "script": [tmp_path / "train.py", str(tmp_path)], "depth": "smoke"}
    cases.write_config(tmp_path, {"inherit": str(python)}, {"a": case | {"device": "cuda"}})
    wheel = small_wheel(tmp_path / "dist", "kernels", {"kernels.py": "SIZE = 1\n"})
    with ThreadPoolExecutor() as pool, ExitStack() as strangers:
        run = pool.submit(cases.run, tmp_path, ["--wheel", wheel, "--offline"])
        eventually(lambda: (tmp_path / "started").exists() or run.done())
        if crowded:
            program = (
                "import sys, torch;"
                "held = [torch.ones(2**28, device=at) for at in range(torch.cuda.device_count())];"
                "print(flush=True); sys.stdin.read()"
            )
            stranger = subprocess.Popen(
                [python, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            strangers.enter_context(stranger).stdout.readline()
        (tmp_path / "go").touch()
        run.result()
    launch, verdict = read(tmp_path / "out/cases/a/train/launch.json"), read(tmp_path / "out/verdict.json")
    assert [one["pid"] for one in launch["strangers"]] == ([stranger.pid] if crowded else [])
    assert verdict["status"] == ("inconclusive" if crowded else "rejected")
    assert "memory" in checks_of(verdict)["job.exit"]["message"]


@pytest.mark.parametrize("is_broken", [False, True])
def test_doctor_tries_torch_alone(python, tmp_path, is_broken):
    environment = {"inherit": str(python), "env": {"NCCL_SOCKET_IFNAME": "=none0"} if is_broken else {}}
    cases.write_config(tmp_path, environment, {"a": {"device": "cuda"}})
    said = cases.command(tmp_path, "doctor", "--offline", "--gpu-wait", "10m").stdout
    assert ("torch alone fails" if is_broken else "torch computes and all-reduces") in said


@pytest.mark.slow
@pytest.mark.parametrize("contained", [False, True])
def test_two_cases_get_their_own_gpus_and_see_no_stranger(tmp_path, contained):
    need(2)
    environment = {"requirements": LLAMAFACTORY_STACK}
    if contained:
        image = os.environ.get("CUDA_TEST_IMAGE") or pytest.skip("CUDA_TEST_IMAGE names no image.")
        environment["container"] = {"image": image}
    cases.write_config(
        tmp_path, environment, {name: {"device": "cuda", "depth": "standard"} for name in "ab"}
    )
    assert cases.run(tmp_path, ["--from-index", TRANSFORMERS]) == 0, (tmp_path / "run.log").read_text()
    a, b = (read(tmp_path / f"out/cases/{name}/train/launch.json") for name in "ab")
    assert a["lease"] != b["lease"]
    assert a["strangers"] == b["strangers"] == []


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "pin"), [("trainer", TRANSFORMERS), ("llamafactory", LLAMAFACTORY)])
@pytest.mark.parametrize(
    "layout",
    [{"ranks": 1}, {"ranks": 2}, {"ranks": 2, "accelerate": cases.ACCELERATE_FSDP2}],
    ids=["one", "ddp", "fsdp2"],
)
def test_healthy_stacks_pass_on_gpus(tmp_path, recipe, pin, layout):
    need(layout["ranks"])
    chosen = {
        name: {"recipe": recipe, "device": "cuda", "args": args} | layout for name, args in VARIANTS.items()
    }
    cases.write_config(tmp_path, {"requirements": LLAMAFACTORY_STACK}, chosen)
    assert cases.run(tmp_path, ["--from-index", pin]) == 0, (tmp_path / "run.log").read_text()
