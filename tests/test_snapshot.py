import pytest

from benchmarks.snapshot import RECORDED, statuses


@pytest.mark.parametrize(("version", "evidence"), [(1, "format_1"), (2, "recorded")])
def test_every_check_keeps_its_status_on_all_recorded_evidence(request, version, evidence):
    """A commit that corrects a wrong result runs `python -m benchmarks.snapshot`, and names what changed."""
    assert (
        statuses(request.getfixturevalue(evidence))
        == (RECORDED / f"statuses-{version}.txt").read_text().splitlines()
    )
