import zipfile

import pytest

from acceptance.checks.wheels import is_metapackage, unpublishable
from acceptance.contracts.config import Environment, Publish
from acceptance.environment import archives
from acceptance.environment.archives import read_archive
from acceptance.environment.candidates import choose_wheels, find_files
from acceptance.errors import UsageError
from benchmarks.stacks.wheels import append, delete, plant, replace, small_wheel

SOURCES = {
    "lib/__init__.py": "x = 1\n",
    "lib/kernel_avx512.so": "ELF",
    "tests/__init__.py": "",
    "other.so": "",
}


@pytest.fixture
def wheel(tmp_path):
    return small_wheel(tmp_path / "made", "lib", SOURCES)


def test_a_sound_wheel_names_the_modules_worth_importing(wheel):
    candidate = read_archive(wheel).candidate
    assert (candidate.problems, candidate.modules, candidate.native_files) == ([], ["lib"], 2)


@pytest.mark.parametrize(
    ("edits", "keep_record", "problem"),
    [
        ({"lib/__init__.py": append("y = 2")}, True, "does not match its hash"),
        ({"lib/__init__.py": delete}, True, "which the archive lacks"),
        ({"METADATA": replace("Version: 1.0", "Version: 1.1")}, False, "METADATA says lib 1.1"),
        ({"METADATA": append("")} | {"WHEEL": delete}, False, "WHEEL is missing"),
        ({"METADATA": replace("Name:", "Requires-Dist: >3\nName:")}, False, "invalid requirement"),
        ({"WHEEL": replace("py3-none", "cp39-cp39")}, False, "tagged for another Python"),
    ],
)
def test_disagreements_are_found(wheel, tmp_path, edits, keep_record, problem):
    (found,) = read_archive(plant(wheel, edits, tmp_path, keep_record=keep_record)).candidate.problems
    assert problem in found


@pytest.mark.parametrize(("name", "problem"), [("lib/extra.py", "no SHA-256"), ("../escape.py", "outside")])
def test_a_file_that_was_slipped_in_is_found(wheel, name, problem):
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr(name, "")
    assert problem in read_archive(wheel).candidate.problems[0]


def test_the_unpacked_size_is_limited(wheel, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 10)
    with pytest.raises(UsageError, match="unpacks to more than"):
        read_archive(wheel)


@pytest.mark.parametrize(
    ("python", "tag"), [("3.10", "cp310-cp310"), ("3.12", "cp311-abi3"), ("3.11", "cp311-cp311")]
)
def test_each_python_takes_the_wheel_that_fits_best(tmp_path, python, tag):
    from packaging.tags import platform_tags

    platform = next(platform_tags())
    for index, own in enumerate(("cp310-cp310", "cp311-cp311", "cp311-abi3")):
        small_wheel(tmp_path / f"deep/{index}", "lib", SOURCES, tag=f"{own}-{platform}")
    small_wheel(tmp_path, "lib", SOURCES)
    small_wheel(tmp_path, "future", {"future.py": ""}, metadata="Requires-Python: >=3.40\n")
    sealed = [read_archive(path) for path in find_files([str(tmp_path)])]
    (chosen,) = choose_wheels("case", Environment(python=python), sealed)
    assert chosen.candidate.filename == f"lib-1.0-{tag}-{platform}.whl"


@pytest.mark.parametrize(
    ("sources", "requires", "expected"),
    [
        ({}, "torch", False),
        ({}, "torch==2.9.1", False),
        ({}, "lib-kernel==1.0", True),
        ({"lib.py": "def version(): ..."}, "lib-kernel==1.0", True),
        ({"lib.py": "def train(): ..."}, "torch", False),
        ({"lib.py": "x = 1\n" * 1000}, "lib-kernel==1.0", False),
        ({"lib/__init__.py": "", "lib/kernel.so": "ELF"}, "lib-base==1.0", False),
        ({"lib.py": "", "payload/kernel.so": "ELF"}, "lib-kernel==1.0", True),
        ({}, None, False),
    ],
)
def test_metapackages(tmp_path, sources, requires, expected):
    wheel = small_wheel(tmp_path, "lib", sources, metadata=f"Requires-Dist: {requires}\n" if requires else "")
    assert is_metapackage(read_archive(wheel).candidate) is expected


def test_a_metapackage_may_pin_another_candidate_or_be_named_by_the_config(tmp_path):
    kernel = read_archive(small_wheel(tmp_path, "kernel", SOURCES, version="3.0")).candidate
    wheel = read_archive(small_wheel(tmp_path, "lib", {}, metadata="Requires-Dist: kernel==3.0\n")).candidate
    assert (is_metapackage(wheel), is_metapackage(wheel, [kernel])) == (False, True)
    assert is_metapackage(wheel, declared=["Lib"])


@pytest.mark.parametrize(
    ("options", "problem", "allowance"),
    [
        ({"version": "1.0+cu128"}, "local version", {"allow-local-versions": True}),
        ({"tag": "py3-none-linux_x86_64"}, "tag linux_x86_64", {"allow-linux-tags": True}),
        (
            {"metadata": "Requires-Dist: x @ https://example.org/x.whl\n"},
            "by URL",
            {"allow-direct-urls": True},
        ),
    ],
)
def test_what_pypi_refuses_can_be_allowed(tmp_path, options, problem, allowance):
    files = [read_archive(small_wheel(tmp_path, "lib", SOURCES, **options)).candidate]
    assert problem in unpublishable(files, Publish())[0]
    assert unpublishable(files, Publish.model_validate(allowance)) == []


def test_size_and_spelling_matter_to_pypi(tmp_path):
    files = [read_archive(small_wheel(tmp_path, "My.Lib", SOURCES)).candidate]
    size, name = unpublishable(files, Publish.model_validate({"max-file-size": "100B"}))
    assert "above max-file-size" in size
    assert "normalised name my_lib" in name
