"""The service's files, and registration against a stand-in for GitHub's API on loopback."""

import json
import os
import pwd
import re
import shlex
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from acceptance.host import service
from acceptance.host.github import default_api_url
from acceptance.host.registration import Registration
from acceptance.redaction import Redactor
from tests.conftest import need
from tests.test_cache import NEW, THEIRS, cache, host  # noqa: F401

# ruff: noqa: F811

KIT = Path(__file__).parents[1] / "runner"
TOKEN, JIT = "github_pat_not-for-jobs", "amludC1jb25maWc="
UNIT = "root/etc/systemd/system/train-acceptance-runner-gpu.service"
SETTINGS = "root/etc/train-acceptance/runners/gpu/runner.json"
RUN_SH = '#!/bin/sh\necho "$0 $*" > seen\nenv >> seen\nls >> seen\n'


class GitHub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.calls, self.runners, self.busy, self.outages = [], set(), set(), 0
        self.pages = {
            "/repos/org/repo": {"private": True},
            "/orgs/org/actions/runner-groups/1": {"allows_public_repositories": False},
        }


class Handler(BaseHTTPRequestHandler):
    def answer(self, code, body):
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b"")

    def do_GET(self):
        if self.server.outages:
            self.server.outages -= 1
            return self.answer(503, None)
        page = self.server.pages.get(self.path.partition("?")[0])
        return self.answer(200, page) if page else self.answer(403, {"message": "Resource not accessible"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.path, body))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"message": f"Bad credentials: {self.headers['Authorization']}"})
        self.server.runners.add(number := len(self.server.calls))
        return self.answer(201, {"runner": {"id": number}, "encoded_jit_config": JIT})

    def do_DELETE(self):
        number = int(self.path.rpartition("/actions/runners/")[2])
        if number in self.server.busy:
            return self.answer(422, {"message": "Runner is still running a job"})
        code = 204 if number in self.server.runners else 404
        self.server.runners.discard(number)
        return self.answer(code, None)

    def log_message(self, *_args):
        pass


@pytest.fixture
def github():
    with GitHub() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def install(cli, tmp_path, github, monkeypatch):
    monkeypatch.setattr(service, "_ensure_runnable", lambda *_: None)  # This Python may be private.
    (tmp_path / "actions-runner/_work/last-job").mkdir(parents=True)
    (tmp_path / "actions-runner/run.sh").write_text(RUN_SH)
    (tmp_path / "actions-runner/run.sh").chmod(0o755)
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    (tmp_path / "token").chmod(0o600)
    umask = os.umask(0o022)

    def call(*words, url="https://github.com/org/repo"):
        places = ["--token-file", "token", "--runner-dir", "actions-runner", "--root", "root"]
        api = f"http://127.0.0.1:{github.server_port}"
        return cli("runner", "install", "--url", url, "--api-url", api, "--user", "nobody", *places, *words)

    yield call
    os.umask(umask)


def unit_commands(tmp_path):
    lines = re.findall(r"^(Exec\w+)=[-+]*(.*)$", (tmp_path / UNIT).read_text(), re.MULTILINE)
    return {key: shlex.split(line) for key, line in lines}


def test_a_dry_run_shows_the_unit_and_writes_nothing(install, tmp_path):
    result = install("--dry-run")
    assert (result.code, "would write" in result.text, "Restart=always" in result.text) == (0, True, True)
    assert TOKEN not in result.text
    assert not (tmp_path / "root").exists()


def test_outside_a_staging_root_the_service_is_started(install):
    result = install("--root", "/", "--dry-run")
    assert "would run systemctl enable --now train-acceptance-runner-gpu.service" in result.text


def test_uninstall_removes_what_install_wrote_and_no_more(install, cli, tmp_path):
    assert install().code == 0
    written = [path for path in (tmp_path / "root").rglob("*") if path.is_file()]
    assert not any(re.search(f"@[A-Z_]+@|{TOKEN}", path.read_text()) for path in written)
    assert cli("runner", "uninstall", "--root", "root", "--dry-run").code == 0
    assert len(written) == 6
    assert all(path.exists() for path in written)
    assert cli("runner", "uninstall", "--root", "root").code == 0
    assert not any(path.exists() for path in written)
    assert (tmp_path / "token").exists()
    assert "No runner named gpu" in cli("runner", "uninstall", "--root", "root").text


def test_systemd_accepts_the_unit(install, tmp_path):
    need("systemd-analyze")
    install()
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / UNIT], capture_output=True, text=True)
    assert (result.returncode, "train-acceptance" in result.stdout + result.stderr) == (0, False), (
        result.stderr
    )


def test_shellcheck_accepts_the_scripts(install, tmp_path):
    need("shellcheck")
    install()
    scripts = [
        *KIT.glob("*.sh"),
        *(tmp_path / "root").rglob("*.sh"),
        KIT.parent / ".ci/run",
        KIT.parent / "action/install.sh",
    ]
    assert subprocess.run(["shellcheck", *scripts], check=False).returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--user", "root"], "must not run as root"),
        (["--user", "no-such-user"], "useradd"),
        (["--url", "https://github.com/"], "Write it like https://github.com/ORG"),
        (["--api-url", "http://example.org"], "--api-url http://example.org cannot be used"),
        (["--runner-dir", "."], "has no run.sh"),
        (["--token-file", "gone"], "cannot be read"),
        (["--token-file", "actions-runner/run.sh"], "does not hold a token"),
        (["--name", "../x"], "cannot name a service"),
        (["--name", "second"], "Unpack a copy for each runner"),
    ],
)
def test_bad_usage(install, words, message):
    install()
    result = install(*words)
    assert (result.code, message in result.text) == (2, True), result.text


def test_a_token_that_jobs_could_read_is_refused(install, tmp_path):
    (tmp_path / "token").chmod(0o644)
    assert "Jobs could read or replace" in install().text


def test_code_that_jobs_could_change_is_not_run_as_root(install, tmp_path, monkeypatch):
    (tmp_path / "python").touch()
    (tmp_path / "python").chmod(0o777)
    monkeypatch.setattr(service.sys, "executable", str(tmp_path / "python"))
    assert "which the service would run as root" in install().text


@pytest.mark.skipif(os.geteuid() != 0, reason="The unit registers as root.")
@pytest.mark.parametrize(
    ("url", "scope"),
    [("https://github.com/org/repo", "repos/org/repo"), ("https://github.com/org/", "orgs/org")],
)
def test_the_units_commands_start_one_ephemeral_runner(install, tmp_path, github, url, scope):
    install("--labels", "gpu, h100", url=url)
    for key in ("ExecStartPre", "ExecStart"):
        result = subprocess.run(unit_commands(tmp_path)[key], capture_output=True, text=True)
        assert (result.returncode, TOKEN in result.stdout + result.stderr) == (0, False), result.stderr
    ((path, body),) = github.calls
    assert path == f"/{scope}/actions/runners/generate-jitconfig"
    assert (body["labels"], body["runner_group_id"]) == (["self-hosted", "gpu", "h100"], 1)
    argv, *rest = (tmp_path / "actions-runner/seen").read_text().splitlines()
    assert (argv, f"ACTIONS_RUNNER_INPUT_JITCONFIG={JIT}" in rest) == ("./run.sh ", True)
    assert not [line for line in rest if TOKEN in line or line == "_work"]
    handover = (tmp_path / "root/run/train-acceptance/gpu/jitconfig").stat()
    assert (handover.st_size, handover.st_mode & 0o777, handover.st_uid) == (
        0,
        0o600,
        pwd.getpwnam("nobody").pw_uid,
    )
    subprocess.run(unit_commands(tmp_path)["ExecStopPost"], check=True)
    assert github.runners == set()


@pytest.mark.skipif(os.geteuid() != 0, reason="The unit registers as root.")
def test_runners_that_crash_are_started_less_and_less_often(install, tmp_path, github):
    install()

    def one_life(*, does_a_job):
        Registration(tmp_path / SETTINGS, Redactor({})).register()
        if does_a_job:
            github.runners.clear()
        Registration(tmp_path / SETTINGS, Redactor({})).deregister()
        return Registration(tmp_path / SETTINGS, Redactor({})).pause

    assert [one_life(does_a_job=False) for _ in range(9)] == [2, 4, 8, 16, 32, 64, 128, 256, 300]
    assert one_life(does_a_job=True) == 0
    assert len({body["name"] for _, body in github.calls}) == 10


def test_a_refused_token_is_named_and_not_shown(install, cli, tmp_path):
    install()
    (tmp_path / "token").write_text("github_pat_expired")
    result = cli("runner", "register", SETTINGS)
    assert (result.code, "Replace the token" in result.text, "github_pat_expired" in result.text) == (
        3,
        True,
        False,
    )
    assert Registration(tmp_path / SETTINGS, Redactor({})).pause == 2


def test_the_api_follows_from_the_url():
    assert default_api_url("https://github.com/org") == "https://api.github.com"
    assert default_api_url("https://git.example.org/org/repo") == "https://git.example.org/api/v3"


@pytest.mark.parametrize("hook", ["job-started.sh", "job-completed.sh"])
def test_hooks_clear_our_leftovers_and_prune_the_oldest(install, tmp_path, cache, hook):
    install()
    subprocess.run([(tmp_path / SETTINGS).with_name(hook)], check=True)
    assert cache() == {"uv/archive", NEW, *THEIRS}


def test_the_kubernetes_values_give_the_runner_gpus_and_shared_memory():
    pod = yaml.safe_load((KIT / "arc-values.yaml").read_text())["template"]["spec"]
    (runner,) = pod["containers"]
    assert (runner["name"], "nvidia.com/gpu" in runner["resources"]["limits"]) == ("runner", True)
    assert {mount["name"] for mount in runner["volumeMounts"]} == {
        volume["name"] for volume in pod["volumes"]
    }
