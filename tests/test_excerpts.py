"""What a failure shows of a process's output. tests/live/test_attribution.py has whole runs."""

import subprocess
import sys

from acceptance.scheduling.tracebacks import excerpt

FAREWELL = "import atexit\natexit.register(print, '\\n'.join(['nanobind: leaked 1 instance!'] * 30))\n"
CHAINED = """
def deep(n):
    return deep(n - 1) if n else {}["inner"]
try:
    deep(2)
except KeyError as error:
    raise RuntimeError("outer") from error
"""


def output_of(source):
    words = [sys.executable, "-u", "-X", "faulthandler", "-c", FAREWELL + source]
    return subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def test_the_cause_is_kept_and_the_farewell_is_not():
    lines = excerpt(output_of(CHAINED), 20)
    assert ("KeyError: 'inner'" in lines, lines[-1]) == (True, "RuntimeError: outer")


def test_torchs_prefix_for_a_rank_hides_no_traceback():
    prefixed = "\n".join(f"[rank1]: {line}" for line in output_of(CHAINED).splitlines())
    assert excerpt(prefixed, 20) == excerpt(output_of(CHAINED), 20)


def test_a_destructors_error_does_not_take_the_place_of_the_failure():
    source = "class A:\n    def __del__(self):\n        raise OSError('late')\na = A()\n1 / 0"
    assert "OSError: late" in output_of(source)
    assert excerpt(output_of(source), 20)[-1] == "ZeroDivisionError: division by zero"


def test_a_fatal_signal_shows_its_own_stack_and_no_earlier_traceback():
    source = "import os, traceback\ntry:\n    1 / 0\nexcept Exception:\n    traceback.print_exc()\nos.abort()"
    lines = excerpt(output_of(source), 20, crashed=True)
    assert (lines[0], any("ZeroDivision" in line for line in lines)) == ("Fatal Python error: Aborted", False)
