"""Downloads a model from the hub. It runs as a child process, so that a signal can end it.

Usage: python -m acceptance.planning.hub REPOSITORY REVISION RESULT_FILE [without-weights]
"""

import sys
from pathlib import Path

SUPPORT_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


def _download(repository: str, revision: str | None) -> Path:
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

    if sys.argv[4:]:
        return fetch(SUPPORT_FILES)
    folder = fetch([*SUPPORT_FILES, "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        folder = fetch([*SUPPORT_FILES, "pytorch_model*.bin"])
    return folder


if __name__ == "__main__":
    try:
        Path(sys.argv[3]).write_text(str(_download(sys.argv[1], sys.argv[2] or None)), encoding="utf-8")
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())}")
