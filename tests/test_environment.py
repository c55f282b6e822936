"""Installing, with the real uv and small real wheels."""

import itertools
import marshal
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from acceptance.contracts.config import Config, Environment
from acceptance.contracts.run import EnvironmentRecord
from acceptance.environment.archives import read_archive
from acceptance.environment.installer import Installer
from acceptance.environment.mounts import Mount, config_mounts
from acceptance.environment.preparation import Preparation
from acceptance.environment.provenance import audit, site_packages
from acceptance.environment.variables import job_variables
from acceptance.errors import RunnerError, UsageError
from acceptance.pipeline.sealing import Sealer
from acceptance.planning.config_file import ConfigFile
from acceptance.scheduling.leases import Lease
from benchmarks.stacks.nvml import ScriptedGpus
from benchmarks.stacks.wheels import small_wheel
from tests.index_server import serving


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.delenv("UV_CACHE_DIR", raising=False)
    small_wheel(tmp_path / "links", "upstream", {"upstream/__init__.py": "who = 'upstream'"})
    small_wheel(
        tmp_path / "links", "user", {"user.py": "import upstream"}, metadata="Requires-Dist: upstream\n"
    )
    return ConfigFile(tmp_path / "acceptance.yml", Config.model_construct(cases={}))


def installer(config, environment, name="env"):
    folder = config.path.parent
    return Installer(environment, config, folder / "cache", folder / name, str, offline=True)


def prepare(config, wheel, keys=None, extras=None, name="env"):
    environment = Environment.model_validate({"find-links": ["links"], **(keys or {})})
    record = EnvironmentRecord(python="3.11", wheels=[wheel.name])
    preparation = Preparation(
        environment, installer(config, environment, name), [read_archive(wheel)], extras or {}, record, str
    )
    preparation.import_timeout = 60
    return preparation.install() and preparation.check_imports(Lease()), preparation


def test_the_lock_records_every_package_with_its_hash(config, tmp_path):
    metadata = "Provides-Extra: more\nRequires-Dist: user; extra == 'more'\n"
    wheel = small_wheel(tmp_path, "lib", {"lib.py": "import user"}, metadata=metadata)
    ready, preparation = prepare(config, wheel, extras={"lib": {"more"}})
    lock = {package.name: package.sha256 for package in preparation.record.installation.lock}
    assert ready
    assert lock == {
        read_archive(p).candidate.name: read_archive(p).candidate.sha256 for p in tmp_path.glob("*.whl")
    } | {read_archive(p).candidate.name: read_archive(p).candidate.sha256 for p in tmp_path.glob("links/*")}


def test_a_second_install_adds_no_copy_of_a_dependency_to_the_cache(config, tmp_path):
    with serving(list((tmp_path / "links").iterdir())) as address:
        environment = Environment(indexes=[f"http://{address}/simple"])
        for name in ("first", "second"):
            uv = Installer(environment, config, tmp_path / "cache", tmp_path / name, str, offline=False)
            python = uv.create(uv.folder / "venv")
            uv.install(python, uv.resolve(["upstream"]))
    assert len(list((tmp_path / "cache").glob("uv/archive-*/*/upstream"))) == 1


def test_a_dependency_that_does_not_build_is_the_hosts_fault(config, tmp_path):
    (source := tmp_path / "native-1.0").mkdir()
    (source / "PKG-INFO").write_text("Metadata-Version: 2.2\nName: native\nVersion: 1.0\n")
    (source / "backend.py").write_text("def build_wheel(*args):\n    raise OSError('nvcc was not found')")
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    with tarfile.open(tmp_path / "links/native-1.0.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)
    wheel = small_wheel(tmp_path, "lib", {"lib.py": ""}, metadata="Requires-Dist: native\n")
    with pytest.raises(RunnerError, match=r"(?s)does not build on this host.*native"):
        prepare(config, wheel)


def install_from_a_lagging_index(config, monkeypatch, *, stale_answers):
    """The index lists native 2.0 to the resolver, and then answers as a mirror that has only 1.0."""
    folder = config.path.parent
    monkeypatch.setattr("acceptance.environment.installer._RELISTING_PAUSES", (0, 0.01, 0.01))
    old, new = (small_wheel(folder / "index", "native", {"native.py": ""}, version=v) for v in ("1.0", "2.0"))
    is_listed = itertools.chain([True], [False] * stale_answers, itertools.repeat(True))

    def lagging(entry, _html):
        return entry if entry["filename"] == old.name or next(is_listed) else None

    wheel = small_wheel(folder, "lib", {"lib.py": ""}, metadata="Requires-Dist: native\n")
    with serving([old, new], tamper=lagging) as address:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://{address}/simple")
        online = Installer(Environment(), config, folder / "cache", folder / "env", str, offline=False)
        record = EnvironmentRecord(python="3.11", wheels=[wheel.name])
        assert Preparation(Environment(), online, [read_archive(wheel)], {}, record, str).install()
    return {package.name: package.version for package in record.installation.lock}


def test_a_version_that_the_index_lists_only_at_times_is_asked_for_again(config, monkeypatch):
    assert install_from_a_lagging_index(config, monkeypatch, stale_answers=2)["native"] == "2.0"


def test_a_version_that_leaves_the_index_after_resolving_is_not_the_wheels_fault(config, monkeypatch):
    with pytest.raises(RunnerError, match=r"(?s)no longer did.*native==2\.0"):
        install_from_a_lagging_index(config, monkeypatch, stale_answers=100)


def test_an_extra_that_the_wheel_lacks_is_an_error(config, tmp_path):
    _, preparation = prepare(config, small_wheel(tmp_path, "lib", {"lib.py": ""}), extras={"lib": {"sft"}})
    assert "no extra 'sft'" in preparation.record.installation.error


def test_a_fork_is_overlaid_unless_it_replaces_its_upstream(config, tmp_path):
    fork = small_wheel(tmp_path, "upstream_kt", {"upstream/__init__.py": "who = 'fork'"})
    ready, overlaid = prepare(config, fork, {"requirements": ["user"]})
    assert not ready
    assert "upstream installs 1 files of upstream-kt" in overlaid.record.before.overlays[0]
    ready, replaced = prepare(
        config, fork, {"requirements": ["user"], "replaces": {"upstream": "upstream-kt"}}, name="b"
    )
    assert ready
    assert {package.name for package in replaced.record.installation.lock} == {"upstream-kt", "user"}


def overwrite_unseen(path):
    before = path.stat()
    path.write_text("raise SystemExit".ljust(before.st_size)[: before.st_size])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def plant_bytecode(site):
    source = site / "upstream/__init__.py"
    (cached,) = source.parent.glob("__pycache__/*.pyc")
    cached.write_bytes(cached.read_bytes()[:16] + marshal.dumps(compile("raise SystemExit", "", "exec")))


WRITES = {
    "nothing": lambda site: None,
    "the candidate": lambda site: overwrite_unseen(site / "lib.py"),
    "a dependency, keeping its size and time": lambda site: overwrite_unseen(site / "upstream/__init__.py"),
    "a start-up file": lambda site: (site / "sitecustomize.py").write_text("import os; os._exit(1)"),
    "bytecode": plant_bytecode,
    "a removal": lambda site: shutil.rmtree(site / "upstream"),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_what_a_job_writes_to_its_environment_reaches_no_later_run(config, tmp_path, write, compiled):
    def run(name, source):
        wheel = small_wheel(
            tmp_path, "lib", {"lib.py": f"{source}; upstream.who"}, metadata="Requires-Dist: upstream\n"
        )
        ready, preparation = prepare(config, wheel, name=name)
        assert ready
        return preparation, site_packages(preparation.prefix)

    if compiled:
        run("warm-up", "import upstream")[0].give_back(tidy=True)
    first, site = run("first", "import upstream")
    written = (site / "upstream/__init__.py").stat().st_ctime_ns
    WRITES[write](site)
    assert audit(first.prefix, first.wheels).differing == ["lib.py (changed)"] * (write == "the candidate")
    first.give_back()  # As when a run is killed.
    second, site = run("second", "import upstream as upstream")
    assert (second.prefix, audit(second.prefix, second.wheels).differing) == (first.prefix, [])
    if write == "nothing":
        assert (site / "upstream/__init__.py").stat().st_ctime_ns == written


def test_two_runs_at_once_get_an_environment_each(config, tmp_path):
    wheel = small_wheel(tmp_path, "lib", {"lib.py": "import upstream"}, metadata="Requires-Dist: upstream\n")
    (_, first), (ready, second) = prepare(config, wheel), prepare(config, wheel, name="second")
    assert (ready, first.prefix != second.prefix) == (True, True)


def test_a_dependency_with_new_bytes_gets_a_new_environment(config, tmp_path):
    wheel = small_wheel(tmp_path, "lib", {"lib.py": "import upstream"}, metadata="Requires-Dist: upstream\n")
    prepare(config, wheel)[1].give_back()
    small_wheel(tmp_path / "links", "upstream", {"upstream/__init__.py": "raise ImportError"})
    assert not prepare(config, wheel, name="second")[0]


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import gone", "ModuleNotFoundError: No module named 'gone'"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGILL)", "the process died of SIGILL"),
        ("import os; os._exit(0)", "the process exited with 0"),
    ],
)
def test_a_broken_import_is_named_and_the_others_still_run(config, tmp_path, source, error):
    ready, preparation = prepare(
        config, small_wheel(tmp_path, "lib", {"a.py": "", "b.py": source, "c.py": ""})
    )
    assert not ready
    assert {r.module: r.error for r in preparation.record.installation.imports} == {
        "a": None,
        "b": error,
        "c": None,
    }


def test_as_user_finds_a_dependency_that_a_pin_was_hiding(config, tmp_path):
    wheel = small_wheel(tmp_path, "lib", {"lib.py": "import upstream"})
    ready, preparation = prepare(config, wheel, {"requirements": ["upstream"], "as-user": True})
    assert not ready
    assert "No module named 'upstream'" in preparation.record.as_user.imports[0].error


def test_a_python_that_the_machine_lacks_is_the_runners_fault(config, tmp_path):
    with pytest.raises(RunnerError, match=r"Python 3\.99"):
        prepare(config, small_wheel(tmp_path, "lib", {"lib.py": ""}), {"python": "3.99"})


BACKEND = """
import shutil
def build_wheel(folder, *_args, **_kwargs):
    return shutil.copy("lib-1.0-py3-none-any.whl", folder).rpartition("/")[2]
"""


@pytest.mark.parametrize("builds", [True, False])
def test_an_sdist_with_no_wheel_is_built(config, tmp_path, builds):
    source = tmp_path / "lib-1.0"
    small_wheel(source, "lib", {"lib.py": ""})
    (source / "PKG-INFO").write_text("Metadata-Version: 2.1\nName: lib\nVersion: 1.0\n")
    (source / "backend.py").write_text(BACKEND if builds else "raise ValueError('no compiler')")
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]'
    )
    with tarfile.open(tmp_path / "lib-1.0.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)
    shutil.rmtree(source)
    sealer = Sealer(tmp_path / "sealed", lambda environment: installer(config, environment))
    sealer.add(tmp_path / "lib-1.0.tar.gz")
    sealer.build_sdists([Environment()], lambda _stage: None)
    sdist, *built = (entry.candidate for entry in sealer.sealed)
    assert [wheel.built_from for wheel in built] == ["lib-1.0.tar.gz"] * builds
    assert any("no compiler" in problem for problem in sdist.problems) is not builds


def test_jobs_get_only_what_they_are_given(monkeypatch):
    withheld = ["HF_TOKEN", "GITHUB_TOKEN", "PYTHONPATH", "PET_NNODES", "ACCELERATE_USE_FSDP", "HTTPS_PROXY"]
    for name in (*withheld, "PIP_INDEX_URL", "NCCL_DEBUG", "RUNNER_TRACKING_ID"):
        monkeypatch.setenv(name, "inherited")
    environment = Environment.model_validate({"pass-env": ["NCCL_*"], "env": {"USE_KT": "1"}})
    variables = job_variables(environment, Path("/venv"), Path("/empty"))
    assert {name for name, value in variables.items() if value == "inherited"} == {
        "NCCL_DEBUG",
        "RUNNER_TRACKING_ID",
    }
    assert (variables["USE_KT"], variables["HOME"], variables["HF_HUB_OFFLINE"]) == ("1", "/empty", "1")


def test_mounts_are_linked_or_refused(config, tmp_path):
    assert config_mounts(Environment(mounts=["links:weights:ro", str(tmp_path)]), config)[1] == {
        Path("weights"): tmp_path / "links"
    }
    for mount, message in (("gone", "does not exist"), ("links:/weights", "without a container")):
        with pytest.raises(UsageError, match=message):
            config_mounts(Environment(mounts=[mount]), config)
    contained = Environment(mounts=["links:/weights", "links:out:rw"], container={"image": "0" * 64})
    links = tmp_path / "links"
    assert config_mounts(contained, config)[0] == [Mount(links, Path("/weights")), Mount(links, links, True)]


def test_hub_kernels_are_off_unless_a_case_wants_them():
    def variables(**env):
        found = job_variables(Environment(env=env), Path("/venv"), Path("/empty"))
        return found["USE_HUB_KERNELS"], found["HF_HUB_OFFLINE"]

    assert (variables(), variables(USE_HUB_KERNELS="YES")) == (("NO", "1"), ("YES", "0"))


@pytest.mark.parametrize(
    ("states", "options", "devices"),
    [
        ("iiii", "", "GPU-stand-in-3,GPU-stand-in-1"),
        ("iiii", "numbered=True", "3,1"),
        ("iiii", "numbered=True, contained=True", "1,0"),
        ("hiii", "numbered=True", "GPU-stand-in-3,GPU-stand-in-1"),
    ],
)
def test_a_server_is_given_its_gpus_by_number_where_numbers_are_certain(tmp_path, states, options, devices):
    program = f"""
from acceptance.environment.variables import Lease, lease_variables
from acceptance.scheduling.inventory import driver
with driver():
    found = lease_variables(Lease(gpus=["GPU-stand-in-3", "GPU-stand-in-1"]), {options})
print(found["CUDA_VISIBLE_DEVICES"])
"""
    variables = os.environ | ScriptedGpus(tmp_path, states).variables
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).strip() == devices
    )
