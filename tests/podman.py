"""A private Podman store, with an image that is made of this machine's own Python."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

# What a manylinux wheel may expect of the system, and what name lookups need.
_LIBRARIES = r"lib(stdc\+\+|gcc_s|z|m|dl|rt|pthread|util|resolv|nss_dns|nss_files)\.so\.\d+"
_CONTAINERFILE = """FROM scratch
COPY root /
ENV PATH=/usr/local/bin:/bin PYTHONPATH=/of-the-image OF_THE_IMAGE=kept LD_LIBRARY_PATH=/usr/local/lib
USER 4321
HEALTHCHECK --interval=1s CMD exit 1
ENTRYPOINT ["/bin/sh", "-c", "exit 99"]
"""


def _output(*words):
    return subprocess.run(words, capture_output=True, text=True, check=False).stdout


def _lay_out(root):
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    library, python = root / "usr/local/lib" / name, Path(sys.executable).resolve()
    skipped = shutil.ignore_patterns(
        "site-packages", "test", "idlelib", "tkinter", "*.a", "*.opt-?.pyc", "config-*"
    )
    shutil.copytree(sysconfig.get_path("stdlib"), library, ignore=skipped, ignore_dangling_symlinks=True)
    linked = re.findall(r"(/\S+) \(0x", _output("ldd", python, "/bin/sh", *library.glob("lib-dynload/*.so")))
    system = re.findall(rf"=> (\S+/{_LIBRARIES})$", _output("/sbin/ldconfig", "-p"), re.MULTILINE)
    files = {path: path for path in ("/bin/sh", *linked, *(match[0] for match in system))}
    files |= {f"/usr/local/lib/{Path(path).name}": path for path in linked if "libpython" in path}
    for target, source in (files | {f"/usr/local/bin/{name}": python}).items():
        (root / target[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / target[1:])


class Podman:
    def __init__(self, folder):
        self.command = ["podman", "--root", f"{folder}/store", "--runroot", f"{folder}/run"]
        # Where Podman itself runs in a sandbox, crun and the default limits can be refused.
        self.command += ["--runtime", "runc"] if shutil.which("runc") else []
        self.options = (
            ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=4096:4096"] if os.geteuid() == 0 else []
        )
        _lay_out(folder / "image/root")
        (folder / "image/Containerfile").write_text(_CONTAINERFILE)
        self.image = self("build", "--quiet", "--format", "docker", folder / "image").split()[-1]
        self.host_file = folder / "host.yml"
        self.host_file.write_text(
            json.dumps({"containers": {"engine": self.command, "options": self.options}})
        )

    def __call__(self, *words):
        result = subprocess.run([*self.command, *words], capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def containers(self):
        return self("ps", "--all", "--format", "{{.Names}}").split()


@contextmanager
def private_podman():
    with tempfile.TemporaryDirectory() as folder:  # Podman limits the length of these paths.
        podman = Podman(Path(folder))
        try:
            yield podman
        finally:
            podman("rm", "--all", "--force", "--time", "0")
            podman("rmi", "--all", "--force")
