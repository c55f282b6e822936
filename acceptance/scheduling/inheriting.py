"""Chooses the variables that a child process takes over. Slurm's agent imports this on each node too."""

import fnmatch
import os
from collections.abc import Iterable

FABRIC = ("NCCL_*", "GLOO_SOCKET_IFNAME", "UCX_*", "FI_*", "OFI_*")
"""They say how a machine's ranks reach the others."""


def inherit(patterns: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for pattern in patterns for name in fnmatch.filter(os.environ, pattern)}
