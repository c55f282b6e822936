"""Which rows each micro-batch held, and which of their tokens were supervised."""

from .. import wire
from ..rows.identifying import identify_rows
from .registry import analysis
from .replayer import Replayer


@analysis("rows", tokens=True)
def read_rows(replayer: Replayer) -> wire.Rows:
    """It also notes in each batch where its packed rows meet, and which of its sequences are a pair."""
    return identify_rows(replayer)
