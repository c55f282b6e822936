"""Downloads a model from the hub. It runs as a child process, so that a signal can end it.

Usage: python -m acceptance.planning.hub REPOSITORY REVISION RESULT_FILE CACHE_ENTRY [without-weights]

The hub's cache may be shared with its user's own work. So a repository that was not there before is noted in
CACHE_ENTRY, and only such a one is ever pruned.
"""

import os
import shutil
import sys
from pathlib import Path

SUPPORT_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_NOTE = "repository"


def downloaded_repository(entry: Path) -> Path | None:
    try:
        folder = Path(os.fsdecode((entry / _NOTE).read_bytes()))
    except OSError:
        return None
    return folder if folder.name.startswith("models--") else None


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


def _note_if_new(repository: str, entry: Path) -> None:
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").absolute()
    if not folder.exists() and not constants.HF_HUB_OFFLINE:
        entry.mkdir(parents=True, exist_ok=True)
        (entry / _NOTE).write_bytes(os.fsencode(folder))


def _download(repository: str, revision: str | None, *, weights: bool) -> Path:
    from huggingface_hub import constants, snapshot_download

    def fetch(patterns: list[str]) -> Path:
        folder = snapshot_download(
            repository,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            local_files_only=constants.HF_HUB_OFFLINE,
        )
        return Path(str(folder))

    if not weights:
        return fetch(SUPPORT_FILES)
    folder = fetch([*SUPPORT_FILES, "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        folder = fetch([*SUPPORT_FILES, "pytorch_model*.bin"])
    return folder


def main(repository: str, revision: str, result: str, entry: str, without_weights: str = "") -> None:
    _note_if_new(repository, Path(entry))
    folder = _download(repository, revision or None, weights=not without_weights)
    Path(result).write_text(str(folder), encoding="utf-8")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())}")
