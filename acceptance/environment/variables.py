"""The environment variables that each kind of child process gets. Everything else is withheld."""

import configparser
import os
import re
from contextlib import suppress
from pathlib import Path

from acceptance.contracts.config import Environment
from acceptance.scheduling.gpu_monitor import MARK
from acceptance.scheduling.inheriting import FABRIC, inherit
from acceptance.scheduling.inventory import bus_indices
from acceptance.scheduling.leases import Lease

_MACHINE = ("LANG", "LC_*", "TZ", "USER", "LOGNAME")
# An image has its own. The Actions runner finds what a job left behind by RUNNER_TRACKING_ID.
_OUTSIDE_CONTAINERS = (
    *("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CC", "CXX", "OPENBLAS_*"),
    *("TMPDIR", "RUNNER_TRACKING_ID"),
)
_NETWORK = ("*_PROXY", "*_proxy", "SSL_CERT_*", "SSL_CLIENT_CERT", "NETRC", "GIT_SSL_CAINFO")
_INSTALLER = (
    *("UV_*INDEX*", "UV_FIND_LINKS", "UV_HTTP_*", "UV_CONCURRENT_*", "UV_OFFLINE", "UV_INSECURE_HOST"),
    *("UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_PYTHON_DOWNLOADS", "UV_PYTHON_INSTALL_MIRROR"),
)
_INSTALLER_OUTSIDE_CONTAINERS = (
    *("HOME", "XDG_*", "PYENV_*", "UV_CACHE_DIR", "UV_CONFIG_FILE", "UV_NO_CONFIG"),
    *("UV_KEYRING_PROVIDER", "UV_PYTHON_*"),
)
_FROM_PIP = {
    "index-url": "UV_DEFAULT_INDEX",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "HTTPS_PROXY",
}


def _pip_settings() -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [Path("/etc/pip.conf"), Path.home() / ".pip/pip.conf", home / "pip/pip.conf"]
    try:
        parser.read([*files, Path(os.environ.get("PIP_CONFIG_FILE", os.devnull))])
    except (configparser.Error, UnicodeDecodeError):
        parser.clear()
    stored = {
        key: value for part in ("global", "install") if part in parser for key, value in parser[part].items()
    }
    given = {key: os.environ.get(f"PIP_{key.upper().replace('-', '_')}") for key in _FROM_PIP}
    return {key: value for key in _FROM_PIP if (value := given[key] or stored.get(key))}


def installer_variables(cache: Path, *, contained: bool) -> dict[str, str]:
    """uv ignores pip's settings, so those that say where packages come from are translated."""
    translated = {_FROM_PIP[key]: value for key, value in _pip_settings().items()}
    if links := translated.get("UV_FIND_LINKS"):
        translated["UV_FIND_LINKS"] = ",".join(links.split())
    if "UV_INDEX_URL" in os.environ:
        translated.pop("UV_DEFAULT_INDEX", None)
    if extra := os.environ.get("PIP_EXTRA_INDEX_URL"):
        translated["UV_EXTRA_INDEX_URL"] = extra
    defaults = {
        "UV_CACHE_DIR": str(cache / "uv"),
        "UV_HTTP_TIMEOUT": "180",
        "UV_NO_PROGRESS": "1",
        "NO_COLOR": "1",
    }
    own = (
        {"HOME": "/tmp", "UV_PYTHON_INSTALL_DIR": str(cache / "python")}
        if contained
        else inherit((*_OUTSIDE_CONTAINERS, *_INSTALLER_OUTSIDE_CONTAINERS))
    )
    return defaults | translated | inherit((*_MACHINE, *_NETWORK, *_INSTALLER)) | own


def _fabric_variables(*, contained: bool) -> dict[str, str]:
    """How this host's GPUs reach each other. NCCL's files are out of sight of a job with its own home."""
    variables: dict[str, str] = {}
    for path in (
        Path("/etc/nccl.conf"),
        Path(os.environ.get("NCCL_CONF_FILE") or Path.home() / ".nccl.conf"),
    ):
        with suppress(OSError):
            text = path.read_text(encoding="utf-8", errors="replace")
            variables |= dict(re.findall(r"(?m)^(\w+)=(.*)$", text))
    variables |= inherit(FABRIC)
    # A container has no interface but its loopback.
    return {name: value for name, value in variables.items() if not (contained and name.endswith("_IFNAME"))}


def job_variables(
    environment: Environment, prefix: Path, home: Path, programs: str | None = None
) -> dict[str, str]:
    """An empty home as well: the real one holds hub tokens and accelerate's default config.

    `programs` is an inherited Python's folder of them, where conda keeps its compilers.
    """
    # torch asks for the user's name, which an image's /etc/passwd does not have.
    outside = (
        {"USER": "job"} if environment.container else {"PATH": os.defpath} | inherit(_OUTSIDE_CONTAINERS)
    )
    variables = outside | inherit(_MACHINE) | _fabric_variables(contained=bool(environment.container))
    variables |= {
        "PATH": os.pathsep.join(filter(None, [str(prefix / "bin"), programs, variables.get("PATH")])),
        "VIRTUAL_ENV": str(prefix),
        "HOME": str(home),
        "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # transformers would fetch them for any model on a GPU, and the hub is off.
        "USE_HUB_KERNELS": "NO",
        "TOKENIZERS_PARALLELISM": "false",
        "WANDB_MODE": "disabled",
    }
    if environment.inherit:  # Until the start-up module lets bytecode be written outside the base.
        variables["PYTHONDONTWRITEBYTECODE"] = "1"
    stated = inherit(environment.pass_env) | environment.env
    if (
        stated.get("USE_HUB_KERNELS", "NO").upper() in ("YES", "TRUE", "ON", "1")
        and not environment.container
    ):
        variables |= {"HF_HUB_OFFLINE": "0"} | inherit(_NETWORK)
    return variables | stated


def lease_variables(lease: Lease, *, numbered: bool = False, contained: bool = False) -> dict[str, str]:
    """These go over the config's own. UUIDs cannot be mistaken, but vLLM and DeepSpeed read numbers only."""
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(lease.gpus)} | ({MARK: lease.id} if lease.gpus else {})
    if numbered and lease.local_gpus and (indices := bus_indices(lease.gpus)):
        # A container is shown the leased GPUs alone.
        seen = [sorted(indices).index(index) for index in indices] if contained else indices
        variables |= {"CUDA_VISIBLE_DEVICES": ",".join(map(str, seen)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return variables


def cpu_variables(ranks: int, *, tiny: bool, cores: int | None = None) -> dict[str, str]:
    """`cores` are those of one rank, where this machine's do not count."""
    cores = cores or len(os.sched_getaffinity(0)) // ranks
    return {
        # Without it, several CPU ranks load a checkpoint onto the device "cpu:0", and crash.
        "ACCELERATE_TORCH_DEVICE": "cpu",
        # A tiny model gains nothing from threads, and on a busy machine they spin waiting for each other.
        "OMP_NUM_THREADS": "1" if tiny else str(max(1, min(8, cores))),
    }
