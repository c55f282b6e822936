"""`environment.inherit`, with the real uv on a real virtual environment."""

import subprocess
import sys

import pytest

from acceptance.contracts.config import Environment
from acceptance.environment.provenance import audit
from acceptance.errors import RunnerError
from acceptance.scheduling.leases import Lease
from benchmarks.stacks import cases
from benchmarks.stacks.wheels import small_wheel
from tests.conftest import checks_of, read
from tests.index_server import closed_address
from tests.test_environment import config, installer, prepare  # noqa: F401 - a fixture

INHERIT = {"inherit": "base/bin/python"}
COMMAND = "[console_scripts]\nwho = vendor:who\n"


def state(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in folder.rglob("*")}


def install_in_base(config, *wheels):  # noqa: F811
    uv = installer(config, Environment(), "making")
    subprocess.run(
        [uv._uv_binary, "pip", "install", "-q", "--no-deps", "--python", "base", *wheels], check=True
    )


@pytest.fixture
def project(config, tmp_path, monkeypatch):  # noqa: F811
    """The base has an old release of the candidate, and a vendor's own package, whose pins are broken."""
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "base"], check=True)
    vendor = {
        "vendor.py": "def who():\n    import lib\n    print(lib.release)",
        "vendor-2.0+nv.dist-info/entry_points.txt": COMMAND,
    }
    install_in_base(
        config,
        small_wheel(
            tmp_path / "old",
            "lib",
            {"lib/__init__.py": "release = 'old'", "lib/gone.py": "", "lib_c.py": ""},
            version="0.1",
        ),
        small_wheel(
            tmp_path / "old",
            "vendor",
            vendor,
            version="2.0+nv",
            metadata="Requires-Dist: lib<0.2\nRequires-Dist: nowhere\n",
        ),
    )
    return config


def candidate(tmp_path, source="import vendor", needs="vendor>=2"):
    sources = {"lib/__init__.py": f"{source}\nrelease = 'new'"}
    return small_wheel(tmp_path / "dist", "lib", sources, metadata=f"Requires-Dist: {needs}\n")


def lock(preparation):
    return {p.name: (p.version, bool(p.inherited)) for p in preparation.record.installation.lock}


def test_the_candidate_shadows_the_base_which_is_never_written_to(project, tmp_path):
    before = state(tmp_path / "base")
    ready, preparation = prepare(project, candidate(tmp_path), INHERIT)
    assert (ready, lock(preparation)) == (True, {"lib": ("1.0", False), "vendor": ("2.0+nv", True)})
    variables = preparation.runtime.variables(tmp_path, Lease())
    assert subprocess.check_output(["who"], env=variables, text=True) == "new\n"
    versions = (
        "import importlib.metadata as m; print([d.version for d in m.distributions() if d.name == 'lib'])"
    )
    assert subprocess.check_output(["python", "-c", versions], env=variables, text=True) == "['1.0']\n"
    assert audit(preparation.prefix, preparation.wheels).differing == []
    preparation.give_back(tidy=True)
    assert state(tmp_path / "base") == before


@pytest.mark.parametrize("module", ["lib.gone", "lib_c"])
def test_the_old_release_does_not_supply_what_the_candidate_forgot(project, tmp_path, module):
    ready, preparation = prepare(project, candidate(tmp_path, f"import {module}"), INHERIT)
    assert not ready
    assert f"No module named '{module}'" in preparation.record.installation.imports[0].error


def test_a_plain_script_of_the_base_runs_with_the_candidate(project, tmp_path):
    files = {"tool-1.0.data/scripts/tool": "#!python\nimport lib, sys\nprint(lib.release, *sys.argv[1:])\n"}
    install_in_base(project, small_wheel(tmp_path / "old", "tool", files))
    _, preparation = prepare(project, candidate(tmp_path), INHERIT)
    said = subprocess.check_output([preparation.prefix / "bin/tool", "a b"], text=True)
    assert said == "new a b\n"


def make_editable(tmp_path, is_listed):
    """As `pip install -e` leaves the base: a .pth file that leads to the checkout."""
    (tmp_path / "checkout/lib").mkdir(parents=True)
    (tmp_path / "checkout/lib/__init__.py").touch()
    (tmp_path / "checkout/lib_ops.py").touch()
    (site,) = tmp_path.glob("base/lib/python*/site-packages")
    (site / "__editable__.lib.pth").write_text(f"{tmp_path / 'checkout'}\n")
    with (site / "lib-0.1.dist-info/RECORD").open("a") as record:
        record.write("__editable__.lib.pth,,\n" * is_listed)
    subprocess.run(["base/bin/python", "-c", "import lib_ops"], check=True)


@pytest.mark.parametrize("is_listed", [True, False], ids=["of-the-package", "of-no-package"])
def test_an_editable_installs_checkout_does_not_supply_it_either(project, tmp_path, is_listed):
    make_editable(tmp_path, is_listed)
    ready, preparation = prepare(project, candidate(tmp_path, "import lib_ops"), INHERIT)
    assert not ready
    assert "No module named 'lib_ops'" in preparation.record.installation.imports[0].error


def test_what_the_base_lacks_comes_from_carried_wheels(project, tmp_path):
    ready, preparation = prepare(project, candidate(tmp_path, "import user, vendor", "user"), INHERIT)
    assert (ready, lock(preparation)["upstream"]) == (True, ("1.0", False))


def test_an_inherited_package_that_the_config_asks_for_must_be_declared(project, tmp_path):
    wheel = small_wheel(tmp_path, "lib", {"lib/__init__.py": "import vendor"})
    ready, preparation = prepare(project, wheel, INHERIT | {"requirements": ["vendor"]})
    assert (ready, "it needs vendor" in preparation.record.installation.imports[-1].error) == (False, True)


def test_a_version_that_the_candidate_rules_out_is_replaced(project, tmp_path):
    small_wheel(tmp_path / "links", "vendor", {"vendor.py": "newer = True"}, version="3.0")
    ready, preparation = prepare(project, candidate(tmp_path), INHERIT)
    assert (ready, lock(preparation)["vendor"]) == (True, ("2.0+nv", True))
    ready, preparation = prepare(
        project, candidate(tmp_path, "from vendor import newer", "vendor>=3"), INHERIT, name="b"
    )
    assert (ready, lock(preparation)["vendor"]) == (True, ("3.0", False))


def test_what_nothing_has_is_not_the_wheels_fault_while_offline(project, tmp_path):
    with pytest.raises(RunnerError, match=r"(?s)do not suffice.*elsewhere.*find-links"):
        prepare(project, candidate(tmp_path, needs="elsewhere"), INHERIT)


def test_a_later_run_that_inherits_nothing_does_not_see_the_base(project, tmp_path):
    wheel = small_wheel(tmp_path, "lib", {"lib/__init__.py": "import vendor"})
    ready, preparation = prepare(project, wheel, INHERIT)
    preparation.give_back(tidy=True)
    assert (ready, prepare(project, wheel, name="b")[0]) == (True, False)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"inherit": "nowhere/python"}, "does not run here"),
        (INHERIT | {"python": "3.99"}, "config asks for 3.99"),
    ],
)
def test_a_base_that_will_not_do(project, tmp_path, keys, message):
    with pytest.raises(RunnerError, match=message):
        prepare(project, candidate(tmp_path), keys)


def test_inherited_versions_are_part_of_the_identity_and_no_index_is_asked(project, tmp_path):
    candidate(tmp_path)
    case = {"recipe": "serve", "serve": {"command": "python -c pass {port}"}}
    cases.write_config(tmp_path, INHERIT, {"a": case})
    identities = []
    for version in ("1", "1", "2"):
        install_in_base(
            project, small_wheel(tmp_path / "old", "unneeded", {"unneeded.py": ""}, version=version)
        )
        out = f"out-{len(identities)}"
        variables = {
            "UV_DEFAULT_INDEX": f"http://{closed_address()}/simple",
            "TRAIN_ACCEPTANCE_CACHE": str(tmp_path / "cache"),
        }
        result = cases.command(tmp_path, "run", "--wheel", "dist", "--output", out, variables=variables)
        assert checks_of(read(f"{out}/verdict.json"))["env.imports"]["status"] == "passed", result.stdout
        identities.append(read(f"{out}/run.json")["cases"][0]["identity"])
    assert identities[0] == identities[1] != identities[2]
