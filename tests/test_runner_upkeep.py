"""A runner's second month, and who may run code on it. GitHub's API is a stand-in on loopback."""

import json
import os
import pwd
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from acceptance.errors import UsageError
from acceptance.host import fleet, service
from acceptance.host.registration import Registration
from acceptance.redaction import Redactor
from tests.conftest import eventually
from tests.test_runner_kit import SETTINGS, UNIT, github, install, unit_commands  # noqa: F401

# ruff: noqa: F811

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="The unit registers as root.")
ensure_runnable = service._ensure_runnable
POLICY = "actions/permissions/fork-pr-contributor-approval"
GROUP = "/orgs/org/actions/runner-groups/1"
PUBLIC = {"private": False, "full_name": "org/repo"}
STRICT, LAX = ({"approval_policy": name} for name in ("all_external_contributors", "first_time_contributors"))
OPEN_GROUP = {"allows_public_repositories": True, "restricted_to_workflows": False, "visibility": "selected"}
SELECTED = {GROUP: OPEN_GROUP, f"{GROUP}/repositories": {"repositories": [PUBLIC]}}
ALL = {GROUP: OPEN_GROUP | {"visibility": "all"}, "/orgs/org/repos": [PUBLIC]}


@pytest.mark.parametrize(
    ("owner", "pages", "code"),
    [
        ("org/repo", {"/repos/org/repo": PUBLIC, f"/repos/org/repo/{POLICY}": STRICT}, 0),
        ("org/repo", {"/repos/org/repo": PUBLIC, f"/repos/org/repo/{POLICY}": LAX}, 2),
        ("org/repo", {"/repos/org/repo": PUBLIC}, 3),
        ("org/repo", {"/repos/org/repo": ["something else"]}, 3),
        ("org", {GROUP: OPEN_GROUP | {"restricted_to_workflows": True}}, 0),
        ("org", SELECTED | {f"/repos/org/repo/{POLICY}": STRICT}, 0),
        ("org", SELECTED | {f"/repos/org/repo/{POLICY}": LAX}, 2),
        ("org", ALL | {f"/orgs/org/{POLICY}": STRICT, f"/repos/org/repo/{POLICY}": STRICT}, 0),
        ("org", ALL | {f"/orgs/org/{POLICY}": STRICT, f"/repos/org/repo/{POLICY}": LAX}, 2),
        ("org", ALL | {f"/orgs/org/{POLICY}": LAX, f"/repos/org/repo/{POLICY}": STRICT}, 2),
    ],
)
def test_a_host_is_not_opened_to_unapproved_pull_requests(install, github, tmp_path, owner, pages, code):
    github.pages |= pages
    result = install(url=f"https://github.com/{owner}")
    assert (result.code, (tmp_path / UNIT).exists()) == (code, code == 0), result.text
    assert ("Require approval for all external contributors" in result.text) == (code == 2)


def test_one_failed_request_to_github_is_tried_again(install, github):
    github.outages = 1
    assert (install().code, github.outages) == (0, 0)


@as_root
def test_a_python_that_the_runners_user_cannot_run_is_refused(install, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_ensure_runnable", ensure_runnable)
    (tmp_path / "private").mkdir(mode=0o700)
    (tmp_path / "private/python").symlink_to("/bin/true")
    monkeypatch.setattr(service.sys, "executable", str(tmp_path / "private/python"))
    result = install()
    assert (result.code, "nobody cannot run" in result.text) == (2, True)


@as_root
def test_folders_and_settings_that_the_runners_user_cannot_use_are_refused(monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # That user cannot reach pytest's folders.
        top, user = Path(name), pwd.getpwnam("nobody")
        top.chmod(0o755)
        (top / "python").write_text(f'#!/bin/sh\n[ "$4" = --version ] || cat {top}/host.yml\n')
        (top / "python").chmod(0o755)
        monkeypatch.setattr(service.sys, "executable", str(top / "python"))
        (top / "host.yml").touch(0o600)
        (top / "runner").mkdir(0o755)
        (top / "etc").mkdir(0o700)
        for part, cause in (
            ("host.yml", "host settings"),
            ("runner", "cannot write"),
            ("etc", "cannot reach"),
        ):
            with pytest.raises(UsageError, match=cause):
                ensure_runnable(user, top / "runner", top / "etc/runners/gpu")
            (top / part).chmod(0o777)
        ensure_runnable(user, top / "runner", top / "etc/runners/gpu")


@pytest.fixture
def runner(install, cli, tmp_path, github, monkeypatch):
    """One installed runner, whose life the test leads as systemd and GitHub's runner would."""
    monkeypatch.setenv("TRAIN_ACCEPTANCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fleet, "_POLL_SECONDS", 0.02)
    install()

    class Runner:
        def command(self, *words):
            return cli("runner", *words, "--root", "root")

        @property
        def status(self):
            return json.loads(self.command("status", "--json").text)[0]

        def start(self):
            return cli("runner", "register", SETTINGS)

        def take_a_job(self):
            github.busy |= github.runners
            variables = os.environ | {"GITHUB_JOB": "accept", "GITHUB_RUN_ID": "42"}
            subprocess.run([(tmp_path / SETTINGS).with_name("job-started.sh")], env=variables, check=True)

        def end_the_job(self):
            github.runners.clear()
            github.busy.clear()
            Registration(tmp_path / SETTINGS, Redactor({})).deregister()

    return Runner()


@as_root
def test_a_drain_lets_the_job_end_and_takes_no_new_one(runner, github):
    runner.start()
    assert runner.status["state"] == "idle"
    runner.take_a_job()
    assert (runner.status["state"], runner.status["job"].endswith("/actions/runs/42")) == ("working", True)
    assert ("draining" in runner.command("drain").text, len(github.runners)) == (True, 1)
    runner.end_the_job()
    assert (runner.start().code, github.runners, runner.status["state"]) == (3, set(), "drained")
    assert (runner.command("resume").code, runner.start().code, runner.status["state"]) == (0, 0, "idle")


@as_root
def test_an_idle_runner_is_withdrawn_unless_a_job_has_just_reached_it(runner, github):
    runner.start()
    github.busy |= github.runners
    assert "draining" in runner.command("drain").text
    github.busy.clear()
    assert ("drained" in runner.command("drain").text, github.runners) == (True, set())


def test_draining_does_not_wait_for_a_job_that_was_cancelled_before_it_started(runner, github, monkeypatch):
    runner.start()
    github.busy |= github.runners
    monkeypatch.setattr(fleet, "checkpoint", github.busy.clear)
    assert ("All are drained" in runner.command("drain", "--wait").text, github.runners) == (True, set())


def test_status_says_why_a_runner_cannot_start(runner, tmp_path):
    (tmp_path / "token").write_text("github_pat_expired")
    runner.start()
    text = runner.command("status").text
    assert ("failing" in text, "Replace the token" in text, "github_pat_expired" in text) == (
        True,
        True,
        False,
    )
    assert runner.command("status", "--name", "other").code == 2


@as_root
@pytest.mark.parametrize("installs", [True, False])
def test_an_upgrade_waits_for_the_job_and_then_serves_again(runner, tmp_path, monkeypatch, installs):
    """pip would replace the code under test, so a script stands in for it, and passes all else on."""
    python, hook = tmp_path / "python", (tmp_path / SETTINGS).with_name("job-completed.sh")
    job = tmp_path / "root/run/train-acceptance/gpu/job"
    pip = f"test -e {job} && exit 9; touch {tmp_path}/installed; exit {int(not installs)}"
    python.write_text(f'#!/bin/sh\nif [ "$3" = pip ]; then {pip}; fi\nexec {fleet.sys.executable} "$@"\n')
    python.chmod(0o755)
    runner.start()
    runner.take_a_job()
    hook.write_text("of the last release")
    monkeypatch.setattr(fleet.sys, "executable", str(python))

    def end_the_job_once_drained():
        eventually(hook.with_name("drained").exists)
        runner.end_the_job()

    (ending := threading.Thread(target=end_the_job_once_drained)).start()
    result = runner.command("upgrade", "./clone")
    ending.join()
    assert (result.code, (tmp_path / "installed").exists()) == (0 if installs else 3, True), result.text
    assert ("runner clean" in hook.read_text(), runner.start().code) == (installs, 0)


@as_root
def test_the_hosts_proxy_reaches_the_runner(runner, tmp_path, monkeypatch):
    runner.start()
    (tmp_path / "host.yml").write_text('proxy: {url: "http://me:a\'b$c@127.0.0.1:1"}')
    monkeypatch.setenv("TRAIN_ACCEPTANCE_HOST", str(tmp_path / "host.yml"))
    subprocess.run(unit_commands(tmp_path)["ExecStart"], check=True)
    assert "https_proxy=http://me:a'b$c@127.0.0.1:1" in (tmp_path / "actions-runner/seen").read_text()
