"""`run`, as far as it gets without training: bad input, and faults of the runner."""

import errno
import subprocess
import sys

import pytest

from acceptance.pipeline import run as pipeline
from acceptance.storage import sha256_of
from benchmarks.stacks.cases import write_config
from benchmarks.stacks.wheels import COMMAND, small_wheel
from tests.conftest import checks_of, failed, read
from tests.index_server import closed_address, serving

PASSWORD = "s3cret-pass"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_ACCEPTANCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.delenv("UV_CACHE_DIR", raising=False)
    write_config(tmp_path, {}, {"llama": {}})
    return small_wheel(tmp_path / "dist", "lib", {"lib.py": ""}, metadata="Requires-Dist: helper\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "either --wheel or --from-index"),
        (["--wheel", "dist", "--from-index", "a==1"], "either --wheel or --from-index"),
        (["--wheel", "dist/gone.whl"], "no such file"),
        (["--wheel", "acceptance.yml"], "no wheel or sdist"),
        (["--wheel", "dist", "--case", "lama"], "Did you mean 'llama'?"),
        (["--wheel", "dist", "--config", "gone.yml"], "Cannot read the config"),
        (["--wheel", "dist", "--output", "acceptance.yml"], "is a file"),
        (["--from-index", "peft>=0.1"], "exact version"),
        (["--from-index", "peft==0.1", "peft==0.2"], "two versions"),
        (["--wheel", ""], "is empty"),
        (["--wheel", "dist", "--offline", "https://me:s3cret-pass@example.org"], "https://***@example.org"),
        (["--wheels", "dist"], "No such option"),
    ],
)
def test_bad_usage(cli, tmp_path, words, message):
    result = cli("run", *words)
    assert result.code == 2
    assert message in result.text
    assert not (tmp_path / "acceptance-output").exists()


def test_two_versions_of_one_package(cli, tmp_path, project):
    other = small_wheel(tmp_path / "dist", "lib", {"lib.py": ""}, version="1.1")
    result = cli("run", "--wheel", project, other)
    assert (result.code, "two versions of lib: 1.0 and 1.1" in result.text) == (2, True)


def test_no_wheel_that_fits_leaves_the_output_free(cli, tmp_path):
    small_wheel(tmp_path / "windows", "lib", {"lib.py": ""}, tag="cp311-cp311-win_amd64")
    result = cli("run", "--wheel", "windows/*.whl")
    assert (result.code, "no wheel fits Python" in result.text) == (2, True)
    assert not (tmp_path / "acceptance-output").exists()


@pytest.mark.parametrize(("model", "message"), [("./gone", "no folder"), ("dist", "lacks")])
def test_a_model_that_is_not_there(cli, tmp_path, model, message):
    write_config(tmp_path, {}, {"a": {"model": model}})
    result = cli("run", "--wheel", "dist")
    assert (result.code, message in result.text) == (2, True)


def test_a_truncated_wheel_is_rejected_and_its_evidence_is_kept(cli, tmp_path, project):
    project.write_bytes(project.read_bytes()[:-40])
    result = cli("run", "--wheel", "dist", "--output", "out")
    assert (result.code, "truncated" in result.text) == (1, True)
    verdict = read("out/verdict.json")
    assert failed(verdict) == {"wheel.valid"}
    again = cli("run", "--wheel", "dist", "--output", "out")
    assert (again.code, "already holds a run" in again.text) == (2, True)
    assert read("out/verdict.json") == verdict
    assert list((tmp_path / "cache/runs").iterdir()) == []


def assert_inconclusive(result, tmp_path, message):
    assert result.code == 3, result.text
    assert message in result.text
    assert read(tmp_path / "out/verdict.json")["status"] == "inconclusive"
    written = [path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not any(PASSWORD in text for text in (result.text, *written))


def test_an_unreachable_index_is_inconclusive(cli, tmp_path):
    write_config(tmp_path, {"indexes": [f"http://me:{PASSWORD}@{closed_address()}/simple"]}, {"a": {}})
    assert_inconclusive(cli("run", "--wheel", "dist", "--output", "out"), tmp_path, "could not be fetched")


@pytest.mark.parametrize(
    "server", [{"password": "another"}, {"status": 403}, {"status": 503}, {"status": 204}], ids=str
)
def test_an_index_that_does_not_serve_is_inconclusive(cli, tmp_path, monkeypatch, server):
    with serving(**server) as address:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:{PASSWORD}@{address}/simple")
        assert_inconclusive(
            cli("run", "--wheel", "dist", "--output", "out"), tmp_path, "could not be fetched"
        )


def test_offline_with_an_empty_cache_is_inconclusive(cli, tmp_path):
    assert_inconclusive(cli("run", "--wheel", "dist", "--output", "out", "--offline"), tmp_path, "network")


def test_a_refused_hub_token_is_inconclusive(cli, tmp_path, monkeypatch):
    write_config(tmp_path, {}, {"a": {"model": "org/private"}})
    monkeypatch.setenv("HF_TOKEN", PASSWORD)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    with serving(status=401) as address:
        monkeypatch.setenv("HF_ENDPOINT", f"http://{address}")
        assert_inconclusive(
            cli("run", "--wheel", "dist", "--output", "out"), tmp_path, "Could not fetch the model"
        )


def test_no_gpu_is_inconclusive_and_never_falls_back(cli, tmp_path, monkeypatch):
    write_config(tmp_path, {}, {"a": {"device": "cuda"}})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_inconclusive(cli("run", "--wheel", "dist", "--output", "out"), tmp_path, "needs 1 GPU(s)")


def test_a_full_disk_is_inconclusive(cli, tmp_path, monkeypatch):
    def write_to_a_full_device(*_args, **_kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pipeline, "provide_model", write_to_a_full_device)
    assert_inconclusive(cli("run", "--wheel", "dist", "--output", "out"), tmp_path, "The disk is full")


def test_a_requirement_that_no_index_has_rejects_the_wheel(cli, tmp_path, monkeypatch):
    with serving() as address:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://{address}/simple")
        assert cli("run", "--wheel", "dist", "--output", "out").code == 1
    assert failed(read("out/verdict.json")) == {"env.resolves"}


def test_from_index_seals_the_served_bytes_through_a_password(cli, tmp_path, monkeypatch, project):
    with serving([project], password=PASSWORD) as address:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:{PASSWORD}@{address}/simple")
        result = cli("run", "--from-index", "lib==1.0", "--output", "out")
        assert result.code == 1, result.text
        assert cli("run", "--from-index", "lib==7", "--output", "other").code == 2
    verdict = read("out/verdict.json")
    assert verdict["candidates"] == [{"filename": project.name, "sha256": sha256_of(project)}]
    assert "helper" in checks_of(verdict)["env.resolves"]["message"]
    assert PASSWORD not in result.text + (tmp_path / "out/run.json").read_text()


def test_run_warns_at_once_about_a_wheel_that_pypi_would_refuse(cli, tmp_path):
    small_wheel(tmp_path / "local", "lib", {"lib.py": ""}, version="1.0+cu128")
    assert "warning: wheel.publishable" in cli("run", "--wheel", "local", "--offline").text


def test_a_reader_that_leaves_changes_neither_the_verdict_nor_the_exit_code(tmp_path):
    words = [*COMMAND, "run", "--wheel", "dist", "--output", "out", "--offline"]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        run.stdout.close()
    assert (run.returncode, read(tmp_path / "out/verdict.json")["status"]) == (3, "inconclusive")


def test_the_controller_never_imports_torch_and_help_imports_little():
    program = "import sys, acceptance.cli.main; print({'torch', 'pydantic', 'requests'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
