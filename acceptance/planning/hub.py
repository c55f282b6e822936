"""Downloads a model from the hub. It runs as a child process, so that a signal can end it.

Usage: python -m acceptance.planning.hub REPOSITORY REVISION RESULT_FILE CACHE_ENTRY [without-weights]

The hub's cache may be shared with its user's own work. So a repository that was not there before is noted in
CACHE_ENTRY with the files that runs fetch, and it is pruned only while it holds no others.
If the disk has no room for those, it exits with NO_ROOM, and RESULT_FILE says how much is needed, and where.
"""

import errno
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

SUPPORT_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
NO_ROOM = errno.ENOSPC
_SPARE_BYTES = 2**30
_NOTE, _FETCHED = "repository", "fetched"


def downloaded_repository(entry: Path) -> Path | None:
    """None once someone else has added to it."""
    try:
        folder = Path(os.fsdecode((entry / _NOTE).read_bytes()))
        fetched = (entry / _FETCHED).read_text(encoding="utf-8").splitlines()
        held = [path.relative_to(folder) for path in folder.glob("snapshots/**/*") if not path.is_dir()]
    except OSError:
        return None
    return folder if folder.name.startswith("models--") and set(map(str, held)) <= set(fetched) else None


def remove_repository(folder: Path) -> None:
    from huggingface_hub import scan_cache_dir

    if not folder.is_dir():
        return
    # The library knows which blobs other repositories share. It skips a download that was cut short.
    cache = scan_cache_dir(folder.parent)
    own = (repository for repository in cache.repos if repository.repo_path == folder.resolve())
    commits = {revision.commit_hash for repository in own for revision in repository.revisions}
    others = (repository for repository in cache.repos if repository.repo_path != folder.resolve())
    # It deletes by commit, and a copy of a repository has the same ones.
    if not commits & {revision.commit_hash for repository in others for revision in repository.revisions}:
        cache.delete_revisions(*commits).execute()
    shutil.rmtree(folder, ignore_errors=True)


def _note(repository: str, entry: Path, files: list[str]) -> None:
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").absolute()
    if any(folder.glob("snapshots/*/*")) and downloaded_repository(entry) != folder:
        return
    entry.mkdir(parents=True, exist_ok=True)
    (entry / _NOTE).write_bytes(os.fsencode(folder))
    with (entry / _FETCHED).open("a", encoding="utf-8") as fetched:
        fetched.writelines(f"snapshots/{name}\n" for name in files)


def _ensure_room(size: int, result: Path) -> None:
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < size + _SPARE_BYTES:
        result.write_text(json.dumps([size + _SPARE_BYTES, str(folder)]), encoding="utf-8")
        sys.exit(NO_ROOM)


def _fetch(repository: str, choice: dict[str, Any], entry: Path, result: Path) -> Path:
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.errors import DryRunError

    if not constants.HF_HUB_OFFLINE:
        with suppress(DryRunError):  # The hub is out of reach, and the cache may do.
            files = snapshot_download(repository, dry_run=True, **choice)
            if lacking := [file for file in files if file.will_download]:
                _ensure_room(sum(file.file_size or 0 for file in lacking), result)
                _note(repository, entry, [f"{file.commit_hash}/{file.filename}" for file in lacking])
    return Path(str(snapshot_download(repository, local_files_only=constants.HF_HUB_OFFLINE, **choice)))


def _module_folders(folder: Path) -> list[str]:
    """Returns the subfolders that a sentence-transformers model lists as its further modules."""
    listing = folder / "modules.json"
    modules = json.loads(listing.read_bytes()) if listing.is_file() else []
    return [module["path"] for module in modules if module.get("path")]


def main(repository: str, revision: str, result: str, entry: str, without_weights: str = "") -> None:
    def fetch_matching(patterns: list[str], ignored: list[str]) -> Path:
        choice = {"revision": revision or None, "allow_patterns": patterns, "ignore_patterns": ignored}
        return _fetch(repository, choice, Path(entry), Path(result))

    def fetch(*weights: str) -> Path:
        """Subfolders mostly hold the same weights in other formats."""
        return fetch_matching([*SUPPORT_FILES, *weights], ["*/*"])

    folder = fetch() if without_weights else fetch("*.safetensors")
    if not without_weights and not any(folder.glob("*.safetensors")):
        folder = fetch("pytorch_model*.bin")
    if not without_weights and (subfolders := _module_folders(folder)):
        fetch_matching([f"{name}/*" for name in subfolders], [])
    Path(result).write_text(str(folder), encoding="utf-8")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())}")
