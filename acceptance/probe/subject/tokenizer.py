"""The tokenizer in the model's files, for reading what the model was given."""

import json
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..blame import NotUnderstoodError


def load_tokenizer(folder: str, args: dict[str, Any]) -> Any:
    """Returns transformers' tokenizer, as the built-in recipe uses it."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=bool(args.get("trust_remote_code")))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def tokenizer_settings(folder: str) -> dict[str, Any]:
    """The file may be one that the trainer under test has written."""
    with suppress(OSError, ValueError):
        return dict(json.loads(Path(folder, "tokenizer_config.json").read_bytes()))
    return {}


def _from_tokenizer_file(folder: str) -> Any:
    path = Path(folder, "tokenizer.json")
    if not (path.is_file() and find_spec("tokenizers")):
        return None
    from tokenizers import Tokenizer as FileTokenizer

    tokenizer = FileTokenizer.from_file(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Tokenizer:
    """It reads tokenizer.json by itself where it can, since transformers' tokenizer may be what is broken."""

    def __init__(self, folder: str, args: dict[str, Any]) -> None:
        self._of_file = _from_tokenizer_file(folder)
        self._of_library = load_tokenizer(folder, args) if find_spec("transformers") else None
        if self._of_library is not None:
            self._describe_by_library()
        elif self._of_file is not None:
            self._describe_by_files(tokenizer_settings(folder))
        else:
            raise NotUnderstoodError(
                "Nothing in the environment can turn the model's tokens back into text. "
                "Add tokenizers or transformers to environment.requirements."
            )
        self._size: int = max(self._size, max(self._special, default=0) + 1)

    def _describe_by_library(self) -> None:
        tokenizer: Any = self._of_library
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self.pad: int | None = tokenizer.pad_token_id
        self.named_tokens = dict(tokenizer.special_tokens_map)
        self.max_length: int | None = tokenizer.model_max_length
        self._special = {*tokenizer.all_special_ids, *(key for key, token in added.items() if token.special)}
        self._size = len(tokenizer)

    def _describe_by_files(self, settings: dict[str, Any]) -> None:
        self.named_tokens = {}
        for name in ("bos_token", "eos_token", "pad_token"):
            token = settings.get(name)
            if token:
                self.named_tokens[name] = token["content"] if isinstance(token, dict) else token
        ids = {name: self._of_file.token_to_id(text) for name, text in self.named_tokens.items()}
        self.bos = ids.get("bos_token")
        self.eos = ids.get("eos_token")
        self.pad = ids.get("pad_token", self.eos)
        self.max_length = settings.get("model_max_length")
        added = self._of_file.get_added_tokens_decoder()
        self._special = {*ids.values(), *(key for key, token in added.items() if token.special)}
        self._size = self._of_file.get_vocab_size()

    def is_special(self, token: int) -> bool:
        """A token that the trainer has added is special too."""
        return token in self._special or token >= self._size

    def is_unknown(self, token: int) -> bool:
        """Tells whether the token stands for text that the vocabulary lacks."""
        return token == getattr(self._of_library, "unk_token_id", None)

    def encode(self, text: str) -> list[int]:
        if self._of_file:
            return list(self._of_file.encode(text, add_special_tokens=False).ids)
        return self.encode_as_the_recipe_does(text)

    def encode_as_the_recipe_does(self, text: str) -> list[int]:
        if self._of_library is None:
            return self.encode(text)
        return list(self._of_library(text, add_special_tokens=False)["input_ids"])

    def text(self, ids: Sequence[int]) -> str:
        """Returns what a reward is shown: the text without special tokens."""
        if self._of_library is None:
            return self.decode([token for token in ids if not self.is_special(token)])
        return str(self._of_library.decode(list(ids), skip_special_tokens=True))

    def decode(self, ids: list[int]) -> str:
        known = [token for token in ids if 0 <= token < self._size]
        if self._of_library is None or (self._of_file and all(map(self._of_file.id_to_token, known))):
            return str(self._of_file.decode(known, skip_special_tokens=False))
        return str(self._of_library.decode(known, clean_up_tokenization_spaces=False))
