"""What `doctor` found, and its renderings."""

from datetime import datetime, timezone
from typing import Literal

from pydantic import AwareDatetime, BaseModel
from rich.console import Console
from rich.text import Text

from acceptance import __version__
from acceptance.reporting.text import inert, markdown, markdown_table

_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


class Finding(BaseModel):
    topic: str = ""
    status: Literal["ok", "warning", "problem"]
    message: str
    fix: str | None = None

    @classmethod
    def ok(cls, message: str) -> "Finding":
        return cls(status="ok", message=message)


class Examination(BaseModel):
    host: str
    machine: str
    time: AwareDatetime
    tool_version: str
    fit: bool
    findings: list[Finding]

    @classmethod
    def of(cls, host: str, machine: str, findings: list[Finding]) -> "Examination":
        fit = all(finding.status != "problem" for finding in findings)
        now = datetime.now(timezone.utc).replace(microsecond=0)
        return cls(
            host=host,
            machine=machine,
            time=now,
            tool_version=__version__,
            fit=fit,
            findings=findings,
        )

    @property
    def headline(self) -> str:
        problems, warnings = (
            sum(f.status == status for f in self.findings) for status in ("problem", "warning")
        )
        return (
            f"The host is {'fit' if self.fit else 'not fit'}: {problems} problem(s), {warnings} warning(s)."
        )

    def show(self, console: Console) -> None:
        for finding in self.findings:
            status = (f"{finding.status:8}", _STYLES[finding.status])
            console.print(Text.assemble(status, inert(f"{finding.topic}: {finding.message}")), soft_wrap=True)
            if finding.fix:
                console.print(Text(inert(f"{'':8}fix: {finding.fix}")), soft_wrap=True)
        console.print(Text(self.headline, _STYLES["ok" if self.fit else "problem"]))

    def as_markdown(self) -> str:
        rows = [(f.topic, f.status, f.message, f.fix or "") for f in self.findings]
        return "\n".join(
            [
                f"# Validation of {markdown(self.host)}\n",
                f"{self.headline}\n",
                f"- Machine: {markdown(self.machine)}",
                f"- Examined at {self.time:%Y-%m-%d %H:%M} UTC by train-acceptance {self.tool_version}\n",
                markdown_table(("Topic", "Status", "Finding", "Fix"), rows),
                "",
            ]
        )
