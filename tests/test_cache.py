"""The cache stays within its limit, and takes nothing from a live run or from its user."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from acceptance.cache import cache_folder, use_entry
from acceptance.environment.variables import installer_variables
from acceptance.pipeline.workspace import workspace
from acceptance.planning import hub
from acceptance.planning.host_file import host_settings_applied
from benchmarks.stacks.cases import write_config
from benchmarks.stacks.wheels import small_wheel
from tests.conftest import read
from tests.index_server import serving

OLD, NEW = (f"candidates/{digit * 64}" for digit in "01")
THEIRS = ["models", "runs/my-experiment", "environments/conda"]


def set_host(folder, text):
    (folder / "host.yml").write_text(f"containers: {{engine: no-such-engine}}\n{text}")


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_ACCEPTANCE_HOST", str(tmp_path / "host.yml"))
    monkeypatch.delenv("TRAIN_ACCEPTANCE_CACHE", raising=False)
    return lambda text: set_host(tmp_path, f"cache: cache\n{text}")


@pytest.fixture
def cache(tmp_path, host):
    host("cache-limit: 2.5MiB\nmin-free: 0")
    for age, name in enumerate(["uv/archive", OLD, NEW, f"runs/{'d' * 16}", *THEIRS]):
        (tmp_path / "cache" / name).mkdir(parents=True)
        (tmp_path / "cache" / name / "file").write_bytes(os.urandom(2**20))
        os.utime(tmp_path / "cache" / name, (age, age))
    return lambda: {
        str(path.parent.relative_to(tmp_path / "cache")) for path in tmp_path.glob("cache/**/file")
    }


def test_a_waiting_run_stops_no_pruning_and_keeps_what_it_uses(cli, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_ACCEPTANCE_CACHE", str(tmp_path / "cache"))
    with workspace("0123456789abcdef") as scratch:
        use_entry(cache_folder() / OLD, scratch)
        os.utime(cache_folder() / OLD, (0, 0))
        assert f"Kept {OLD}, which a run is using" in cli("runner", "clean").text
        assert cache() == {"uv/archive", OLD, *THEIRS}


def test_the_limit_follows_the_free_space(cli, cache, host, tmp_path):
    host("min-free: 0")
    cli("runner", "clean")
    assert cache() == {"uv/archive", OLD, NEW, *THEIRS}
    host(f"min-free: {2 * shutil.disk_usage(tmp_path).total}")
    cli("runner", "clean")
    assert cache() == set(THEIRS)


def test_only_models_that_a_run_downloaded_are_pruned(cli, host, tmp_path, monkeypatch):
    """The hub's files are laid out by hand, where its client would put them."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    def download(name, commit):
        repository = tmp_path / f"hub/models--org--{name}"
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "blobs").mkdir()
        (repository / "blobs/0").write_bytes(os.urandom(2**20))
        (repository / "snapshots" / commit / "model.safetensors").symlink_to("../../blobs/0")

    download("theirs", "a" * 40)
    for digit, name in enumerate(("theirs", "ours", "shared")):
        entry = tmp_path / "cache/downloaded-models" / (str(digit) * 64)
        hub._note(f"org/{name}", entry, [f"{'b' * 40}/model.safetensors"])
    download("ours", "b" * 40)
    download("shared", "c" * 40)  # Its user has fetched another revision.
    host("cache-limit: 0\nmin-free: 0")
    assert "Removed the model org/ours" in cli("runner", "clean").text
    kept = sorted(path.name for path in (tmp_path / "hub").glob("models--*"))
    assert kept == ["models--org--shared", "models--org--theirs"]


def test_an_entry_that_cannot_be_removed_stops_no_pruning(cli, cache, tmp_path):
    stuck = tmp_path / f"cache/environments/{'0' * 24}-0"
    stuck.mkdir()
    os.utime(stuck, (0, 0))
    Path(f"{stuck}.lock").mkdir()
    assert "Could not remove environments/" in cli("runner", "clean").text
    assert OLD not in cache()


@pytest.mark.parametrize(("needed", "left"), [("1.5MiB", {NEW}), ("1GiB", {OLD, NEW})], ids=["fits", "never"])
def test_room_is_made_for_what_a_case_needs(cli, cache, host, tmp_path, monkeypatch, needed, left):
    """The disk is a stand-in, which has 1 MiB free and what has been removed."""
    host("min-free: 0")
    usage = shutil.disk_usage(tmp_path)

    def disk_usage(place):
        removed = len({OLD, NEW} - cache())
        return usage if Path(place).name == "environments" else usage._replace(free=(1 + removed) * 2**20)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    write_config(tmp_path, {"requirements": ["not-in-any-index"]}, {"a": {"needs": {"disk": needed}}})
    text = cli("run", "--wheel", small_wheel(tmp_path, "lib", {"lib.py": ""}), "--offline").text
    assert (cache() & {OLD, NEW}, "of disk, and" in text) == (left, OLD in left), text


def size_of(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*"))


def run_new_candidates(cli, folder, count, *, from_index):
    """Each is installed, and then fails to import, so that no job is started. Yields the cache's size."""
    write_config(folder, {}, {"a": {"recipe": "llamafactory"}})
    for number in range(count):
        sources = {"llamafactory/__init__.py": "raise ImportError", "weights": os.urandom(2**19).hex()}
        wheel = small_wheel(folder / f"dist-{number}", "lib", sources, version=f"1.{number}")
        with serving([wheel]) as address:
            release = ["--from-index", "lib@latest", "--index-url", f"http://{address}/simple"]
            result = cli("run", *(release if from_index else ["--wheel", wheel]), "--output", f"out-{number}")
        assert (result.code, "FAILED env.imports" in result.text) == (1, True), result.text
        yield size_of(folder / "cache")


def test_no_unpacked_candidate_piles_up(cli, host, tmp_path):
    host("min-free: 0")
    assert len(list(run_new_candidates(cli, tmp_path, 3, from_index=False))) == 3
    assert list(Path("cache").glob("uv/**/weights")) == []


@pytest.mark.parametrize("count", [4, pytest.param(30, marks=pytest.mark.slow)])
def test_runs_of_new_candidates_keep_within_a_small_limit(cli, host, tmp_path, count):
    host("cache-limit: 2MiB\nmin-free: 0")
    sizes = list(run_new_candidates(cli, tmp_path, count, from_index=True))
    assert 0 < max(sizes) <= 2 * 2**20


def test_the_hosts_model_cache_and_proxy_reach_children_and_are_put_back(host, monkeypatch, tmp_path):
    for name in ("https_proxy", "HTTPS_PROXY", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    host("model-cache: hub\nproxy: {url: 'http://127.0.0.1:1', bypass: [.internal]}")
    before = dict(os.environ)
    with host_settings_applied():
        assert (cache_folder(), os.environ["HF_HUB_CACHE"]) == (tmp_path / "cache", str(tmp_path / "hub"))
        variables = installer_variables(tmp_path, contained=False)
    assert (variables["HTTPS_PROXY"], variables["no_proxy"][:19]) == (
        "http://127.0.0.1:1",
        ".internal,localhost",
    )
    assert dict(os.environ) == before


def _environment_with_bytecode(cli, folder, output):
    """Its job crashes as it loads. Returns the files of the dependency's bytecode, and its source's stamp."""
    write_config(folder, {"find-links": ["links"]}, {"a": {"recipe": "llamafactory", "same-as": "none"}})
    shipped = f"helper/__pycache__/__init__.{sys.implementation.cache_tag}.pyc"
    small_wheel(folder / "links", "helper", {"helper/__init__.py": "", shipped: "outdated"})
    sources = {"llamafactory/__init__.py": "import helper\nraise ImportError"}
    wheel = small_wheel(folder, "lib", sources, metadata="Requires-Dist: helper\n")
    assert cli("run", "--wheel", wheel, "--offline", "--output", output).code == 1
    (manifest,) = Path("cache").glob("environments/*/manifest.json")
    stamps = read(manifest)
    return [name for name in stamps if name.endswith(shipped)], next(
        stamp for name, stamp in stamps.items() if name.endswith("helper/__init__.py")
    )


def test_an_environment_is_kept_and_compiled_only_after_a_crash_has_its_verdict(cli, host, tmp_path):
    host("min-free: 0")
    compiled, first = _environment_with_bytecode(cli, tmp_path, "first")
    assert compiled == []
    compiled, second = _environment_with_bytecode(cli, tmp_path, "second")
    assert (len(compiled), second) == (1, first)
