"""What PyPI refuses in a file's metadata, as twine sends it."""

import email.utils
import io
from collections.abc import Collection, Iterator
from typing import Any, cast
from urllib.parse import urlsplit

from packaging.metadata import ExceptionGroup, Metadata, RawMetadata, parse_email
from packaging.requirements import Requirement
from trove_classifiers import classifiers, deprecated_classifiers

_SUMMARY_CHARACTERS, _LABEL_CHARACTERS = 512, 32


def _as_sent(raw: RawMetadata) -> dict[str, Any]:
    fields = {key: value for key, value in raw.items() if value and value != "UNKNOWN"}
    if fields.get("metadata_version") == "2.0":  # Never a standard, and taken all the same.
        fields["metadata_version"] = "2.1"
    if str(fields.get("metadata_version")) < "2.4":  # setuptools wrote it before it was standard.
        fields.pop("license_files", None)
    return fields


def _against_the_standard(fields: dict[str, Any]) -> Iterator[str]:
    try:
        Metadata.from_raw(cast(RawMetadata, fields))
    except ExceptionGroup as errors:
        yield from (f"has invalid metadata ({error})" for error in errors.exceptions)


def _classifiers(fields: dict[str, Any]) -> Iterator[str]:
    for name in (name for name in fields.get("classifiers", ()) if name not in classifiers):
        if name in deprecated_classifiers:
            yield f"has the deprecated classifier {name!r}"
        else:
            yield f"has the {'private' if name.startswith('Private ::') else 'unknown'} classifier {name!r}"


def _is_web_address(url: str) -> bool:
    try:
        return urlsplit(url).scheme in ("http", "https") and not any(map(str.isspace, url))
    except ValueError:
        return False


def _addresses(fields: dict[str, Any]) -> Iterator[str]:
    labelled = fields.get("project_urls", {})
    for label in (label for label in labelled if not 0 < len(label) <= _LABEL_CHARACTERS):
        yield f"has the project URL label {label!r}, which needs 1 to {_LABEL_CHARACTERS} characters"
    urls = [*labelled.values(), *(fields[key] for key in ("home_page", "download_url") if key in fields)]
    yield from (f"has {url!r}, which is no http or https URL" for url in urls if not _is_web_address(url))
    for key in ("author_email", "maintainer_email"):
        if address := email.utils.parseaddr(fields.get(key, ""))[1]:
            import email_validator

            try:
                email_validator.validate_email(address, check_deliverability=False)
            except email_validator.EmailNotValidError:
                yield f"has the invalid email address {address!r}"


def _other_projects(fields: dict[str, Any]) -> Iterator[str]:
    for line in (*fields.get("provides_dist", ()), *fields.get("obsoletes_dist", ())):
        try:
            if Requirement(line).url:
                yield f"provides or obsoletes {Requirement(line).name} by URL"
        except ValueError:
            yield f"provides or obsoletes {line!r}, which is no requirement"


def _description(fields: dict[str, Any]) -> Iterator[str]:
    """Markdown and plain text always render."""
    kind = fields.get("description_content_type", "text/x-rst").lower()
    if (text := fields.get("description", "")).strip() and kind.startswith("text/x-rst"):
        from readme_renderer.rst import render

        if render(text, warnings := io.StringIO()) is None:
            why = warnings.getvalue().replace("<string>:", "line ").partition("\n")[0]
            yield f"has a description that does not render as reStructuredText ({why})"


def metadata_refusals(text: bytes, licences: Collection[str]) -> list[str]:
    """Each follows the file's name. `licences` are the paths that a License-File can name."""
    raw, unparsed = parse_email(text)
    fields = _as_sent(raw)
    found = [f"has the unknown, repeated or malformed field {name!r}" for name in unparsed]
    for rule in (_against_the_standard, _classifiers, _addresses, _other_projects, _description):
        found += rule(fields)
    if len(fields.get("summary", "")) > _SUMMARY_CHARACTERS:
        found.append(f"has a summary of more than {_SUMMARY_CHARACTERS} characters")
    if "license" in fields and "license_expression" in fields:
        found.append("has both License and License-Expression")
    return found + [
        f"lacks its License-File {name!r}" for name in fields.get("license_files", ()) if name not in licences
    ]
