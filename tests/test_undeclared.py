"""A package that a wheel needs, and that only the config brings. Real wheels, installs and imports."""

import pytest

from acceptance.contracts.config import Config, Environment
from acceptance.contracts.run import EnvironmentRecord
from acceptance.environment.candidates import seal
from acceptance.environment.installer import Installer
from acceptance.environment.preparation import Preparation
from acceptance.environment.undeclared import imports_of
from acceptance.planning.config_file import ConfigFile
from acceptance.scheduling.leases import Lease
from benchmarks.stacks.wheels import small_wheel

LAZY = "def __getattr__(name):\n    import helper_module\n    return 1\n"
OPTIONAL = "import importlib.util\nif importlib.util.find_spec('helper_module'):\n    import helper_module\n"
BY_VERSION = "from importlib import metadata\nmetadata.version('helper')\n"
BY_ITS_OWN_ERROR = (
    "import importlib.util\nif not importlib.util.find_spec('helper_module'):\n    raise SystemExit('no')\n"
)
EXTRA = "Provides-Extra: more\nRequires-Dist: helper; extra == 'more'\n"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undeclared")
    small_wheel(folder / "links", "helper", {"helper_module.py": ""})
    small_wheel(folder / "links", "helper_fork", {"helper_module.py": ""})
    small_wheel(folder / "links", "middle", {"middle.py": ""}, metadata="Requires-Dist: helper\n")
    small_wheel(folder / "links", "idle", {"idle.py": ""})
    return folder


def error_of(cache, folder, source, metadata="", script="", extras=(), **keys):
    stated = {"requirements": ["helper", "middle", "idle"], "find-links": [str(cache / "links")]} | keys
    environment = Environment.model_validate(stated)
    config = ConfigFile(folder / "acceptance.yml", Config.model_construct(cases={}))
    installer = Installer(environment, config, cache, folder / "scratch", str, offline=True)
    wheel = seal(small_wheel(folder, "lib", {"lib.py": source}, metadata=metadata), folder / "sealed")
    record = EnvironmentRecord(python="", wheels=[])
    preparation = Preparation(
        environment, installer, [wheel], {"lib": set(extras)}, record, str, import_timeout=120
    )
    (folder / "train.py").write_text(script)
    preparation.script_imports = imports_of([str(folder / "train.py")])
    try:
        assert preparation.install(), record.installation.error
        is_fit = preparation.import_for_jobs(Lease())
    finally:
        preparation.give_back()
    errors = [result.error for result in record.installation.imports if result.error]
    assert is_fit == (not errors)
    return "".join(errors)


@pytest.mark.parametrize(
    "keys",
    [
        {"source": "import helper_module"},
        {"source": "import helper_module", "metadata": "Requires-Dist: helper; os_name == 'nt'\n"},
        {"source": "import helper_module", "metadata": EXTRA},
        {"source": BY_VERSION},
        {"source": BY_ITS_OWN_ERROR},
        {"source": LAZY, "script": "import os\nfrom lib import Trainer\n"},
        {"source": LAZY, "script": "def main():\n    from lib import Trainer\n"},
    ],
    ids=["plain", "other system", "extra not installed", "by version", "own error", "lazy", "in main"],
)
def test_it_is_found(cache, tmp_path, keys):
    assert "it needs helper, which no candidate declares" in error_of(cache, tmp_path, **keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"source": "import helper_module", "metadata": "Requires-Dist: Helper>=1\n"},
        {"source": "import helper_module", "metadata": "Requires-Dist: middle\n"},
        {"source": "import helper_module", "metadata": EXTRA, "extras": ["more"]},
        {"source": "import helper_module", "undeclared": ["helper"]},
        {"source": OPTIONAL},
        {"source": LAZY, "script": "from lib import Trainer\n", "metadata": EXTRA},
        {"source": "", "script": "import helper_module\nfrom lib import absent\n"},
        {
            "source": "import helper_module",
            "metadata": "Requires-Dist: helper\n",
            "requirements": ["idle"],
            "replaces": {"helper": "helper-fork"},
        },
    ],
    ids=["declared", "through another", "extra", "excused", "optional", "lazy extra", "the script's", "fork"],
)
def test_it_is_not(cache, tmp_path, keys):
    assert error_of(cache, tmp_path, **keys) == ""
