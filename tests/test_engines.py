"""The choice of a container engine, on stand-ins for the engines' answers and the NVIDIA toolkit's files."""

import pytest

from acceptance.contracts.host import Containers
from acceptance.environment import engine
from acceptance.errors import RunnerError


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(engine, "CDI_FOLDERS", (tmp_path,))
    monkeypatch.setattr(engine, "TOOLKIT_CONFIG", tmp_path / "config.toml")
    (tmp_path / "nvidia.yaml").write_text("cdiVersion: 0.7.0\nadditionalGids: [44]")

    def find(info="false runc", **versions):
        for name, version in versions.items():
            script = f'#!/bin/sh\n[ "$1" = info ] && echo "{info}" || echo "{name} version {version}"\n'
            (tmp_path / name).write_text(script)
            (tmp_path / name).chmod(0o755)
        return engine.find_engine(Containers(), tmp_path)

    return find


@pytest.mark.parametrize(("podman", "chosen"), [("4.9.3", "docker"), ("5.1.0", "podman")])
def test_podman_is_preferred_only_if_it_can_read_the_cdi_file(host, podman, chosen):
    assert host(podman=podman, docker="28.2.2").command == [chosen]


def test_alone_it_serves_cpu_cases_and_names_the_cure_for_the_others(host, tmp_path):
    assert host(podman="4.9.3").gpu_options([])
    with pytest.raises(RunnerError, match="no-additional-gids-for-device-nodes"):
        host().gpu_options(["GPU-a"])
    (tmp_path / "nvidia.yaml").write_text("cdiVersion: 0.5.0")
    assert "--device=nvidia.com/gpu=GPU-a" in host().gpu_options(["GPU-a"])


def test_rootless_docker_needs_no_cgroups(host, tmp_path):
    (tmp_path / "config.toml").write_text("[nvidia-container-cli]\n#no-cgroups = true\n")
    with pytest.raises(RunnerError, match="no-cgroups"):
        host("[name=rootless]", docker="28.2.2").gpu_options(["GPU-a"])
    (tmp_path / "config.toml").write_text("[nvidia-container-cli]\nno-cgroups = true\n")
    assert host().gpu_options(["GPU-a"])[0] == "--gpus"
