"""Finds arguments that the installed trainer does not take."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from acceptance.contracts.fields import unknown_name
from acceptance.environment.provenance import site_packages
from acceptance.environment.runtime import Runtime
from acceptance.recipes._recipe import Vocabulary
from acceptance.scheduling.leases import Lease
from acceptance.storage import read_regular

_PROGRAM = """
import json, pkgutil, sys
classes = [pkgutil.resolve_name(name) for name in sys.argv[2:]]
json.dump([name for one in classes for name in one.__dataclass_fields__], open(sys.argv[1], "w"))
"""


def doubtful(vocabulary: Vocabulary, runtime: Runtime) -> list[str]:
    """Those that the sources do not plainly declare. Reading them spares most runs an import of torch."""
    site, declared = site_packages(runtime.prefix), set()
    for path in (path for pattern in vocabulary.sources for path in site.glob(pattern)):
        with suppress(OSError):
            declared |= set(re.findall(rb"(?m)^    (\w+): ", read_regular(path)))
    return [name for name in vocabulary.given if name.encode() not in declared]


def misspelt(vocabulary: Vocabulary, runtime: Runtime, timeout: float) -> Iterator[str]:
    """It takes no GPU. Classes that cannot be imported are left to the import check and the job."""
    if not (names := doubtful(vocabulary, runtime)):
        return
    home = runtime.new_home()
    if not runtime.python(
        home, Lease(), timeout, ["-c", _PROGRAM, "names.json", *vocabulary.classes]
    ).exit_code:
        known = json.loads(read_regular(home / "names.json"))
        for name in (name for name in names if name not in known):
            yield f"{vocabulary.key}: {unknown_name('argument', name, known, or_all=False)}"
