"""What GPU hosts need of the controller and of a rank's start, as far as that shows without a GPU."""

import os
import threading
import time
from dataclasses import replace

import pytest

from acceptance.contracts.config import Container, Environment
from acceptance.environment.variables import job_variables
from acceptance.probe.job import Job
from acceptance.probe.leased import keep_to_what_is_given, remember_what_is_given
from acceptance.probe.peers import PeerError, Peers
from acceptance.scheduling.host_faults import host_lack


def test_jobs_get_the_hosts_settings_for_nccl(tmp_path, monkeypatch):
    (tmp_path / ".nccl.conf").write_text("# This host\r\nNCCL_P2P_DISABLE=1\r\nNCCL_IB_DISABLE=0\r\n")
    for name, value in {"HOME": tmp_path, "NCCL_IB_DISABLE": 1, "NCCL_SOCKET_IFNAME": "ib0"}.items():
        monkeypatch.setenv(name, str(value))

    def given(**keys):
        variables = job_variables(Environment(**keys), tmp_path, tmp_path / "job")
        return [variables.get(f"NCCL_{name}") for name in ("P2P_DISABLE", "IB_DISABLE", "SOCKET_IFNAME")]

    assert given() == ["1", "1", "ib0"]
    assert given(env={"NCCL_P2P_DISABLE": "0"}) == ["0", "1", "ib0"]
    assert given(container=Container(image="0" * 64)) == ["1", "1", None]


@pytest.mark.parametrize(
    ("leased", "chosen", "due"),
    [
        ("4,5", "0,1", "4,5"),
        ("0,5", "0,1", "0,5"),
        ("4,5", None, "4,5"),
        ("", "0", ""),
        ("4,5", "5", "5"),
        ("4,5", "", ""),
    ],
)
def test_a_launcher_cannot_hand_out_gpus_that_are_not_leased(monkeypatch, leased, chosen, due):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": leased})
    remember_what_is_given()
    del os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ.update({} if chosen is None else {"CUDA_VISIBLE_DEVICES": chosen})
    keep_to_what_is_given()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == due


@pytest.mark.parametrize(("marks", "due"), [({"CROSS_RANK": "0"}, "41000"), ({}, "29500")])
def test_deepspeeds_ranks_meet_at_the_runs_own_port(monkeypatch, marks, due):
    monkeypatch.setattr(os, "environ", {"MASTER_PORT": "41000"})
    remember_what_is_given()
    os.environ.update({"MASTER_PORT": "29500"} | marks)
    keep_to_what_is_given()
    assert os.environ["MASTER_PORT"] == due


@pytest.mark.parametrize(
    ("output", "cure"),
    [
        ("builder.MissingCUDAException: CUDA_HOME does not exist, unable to compile CUDA op(s)", "CUDA_HOME"),
        ("CUDAMismatchException: >- DeepSpeed Op Builder: Installed CUDA version 11.5", "matches torch's"),
        ("ValueError: Hub kernels are disabled through the environment variable", "USE_HUB_KERNELS"),
    ],
)
def test_a_host_that_cannot_build_or_fetch_kernels_is_named(output, cure):
    assert cure in host_lack(output)


@pytest.mark.parametrize("delay", [0, 60])
def test_a_peers_end_may_show_before_its_last_message(tmp_path, monkeypatch, delay):
    texts = dict.fromkeys(("recipe", "device", "model", "data", "holdout", "output", "kept"), "")
    job = Job(stamp={"world_size": 2}, args={}, lora={}, script=[], folder=str(tmp_path), **texts)
    peers = Peers(replace(job, nodes=2, file_delay=delay))
    monkeypatch.setenv("NODE_RANK", "0")
    peers.begin("topic")
    (tmp_path / "rank-1.exit").touch()

    def arrive():
        while not (own := tmp_path / "peers/topic.1-0").exists():
            time.sleep(0.01)
        time.sleep(0.5)
        own.with_name("topic.1-1").hardlink_to(own)

    if delay:
        threading.Thread(target=arrive).start()
        assert peers.gather("hello") == ["hello", "hello"]
    else:
        with pytest.raises(PeerError):
            peers.gather("hello")
