"""A verdict as JUnit XML: a suite for each case, and a test for each check."""

import re
from xml.etree import ElementTree

from acceptance.contracts.verdict import CheckResult, Verdict
from acceptance.reporting import wording
from acceptance.reporting.text import inert

_TAGS = {"failed": "failure", "not-run": "error", "waived": "skipped", "not-applicable": "skipped"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def _text(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "?", inert(text))  # XML has no spelling for these two.


def _counts(checks: list[CheckResult]) -> dict[str, str]:
    counts = {name: sum(_TAGS.get(check.status) == tag for check in checks) for name, tag in _COUNTS.items()}
    return {name: str(count) for name, count in ({"tests": len(checks)} | counts).items()}


def as_junit(verdict: Verdict) -> str:
    ended = [CheckResult(id="run", status="not-run", message=verdict.trouble)] if verdict.trouble else []
    groups = [(case or "(run)", checks if case else checks + ended) for case, checks in verdict.groups]
    root = ElementTree.Element(
        "testsuites", _counts([c for _, checks in groups for c in checks]), name="train-acceptance"
    )
    for (case, checks), seconds in zip(groups, [0, *(case.seconds for case in verdict.cases)], strict=True):
        suite = ElementTree.SubElement(
            root, "testsuite", _counts(checks), name=_text(case), time=str(seconds)
        )
        for check in checks:
            test = ElementTree.SubElement(suite, "testcase", classname=_text(case), name=check.id)
            if tag := _TAGS.get(check.status):
                lines = [wording.place(case, check), wording.measurement(check)]
                lines += [f"{wording.log_title([check])}:", *check.log_tail] if check.log_tail else []
                outcome = ElementTree.SubElement(test, tag, message=_text(check.message), type=check.status)
                outcome.text = _text("\n".join(filter(None, lines)))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
