import pytest

from benchmarks.snapshot import RECORDED, statuses


@pytest.mark.parametrize("version", ["1", "3", "4-earlier", "4", "5-earlier", "5"])
def test_every_check_keeps_its_status_on_all_recorded_evidence(request, version):
    """A commit that corrects a wrong result runs `python -m benchmarks.snapshot`, and names what changed."""
    assert (
        statuses(request.getfixturevalue(f"format_{version}".replace("-", "_")))
        == (RECORDED / f"statuses-{version}.txt").read_text().splitlines()
    )
