"""The trainer recipe's examples and batches, where rows have images."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from ..encoding import IGNORED, turns_of
from ..job import Job
from ..marks import IMAGE
from ..subject.images import Images, noise_image, open_image

Example = dict[str, Any]


class ImageBatches:
    def __init__(self, job: Job, images: Images, tokenizer: Any) -> None:
        self._job = job
        self._images = images
        self._tokenizer = tokenizer

    def _of_marked_turns(self, texts: list[str], paths: list[str]) -> Iterator[dict[str, list[int]]]:
        """An image's tokens may depend on how many its row has, so all are processed at once."""
        end = self._tokenizer.eos_token
        processed = self._images.process("".join(text + end for text in texts), list(map(open_image, paths)))
        ends = (at for at, token in enumerate(processed.ids) if token == self._tokenizer.eos_token_id)
        start = 0
        for text in texts:
            stop = list(islice(ends, 1 + text.count(end)))[-1]
            yield {key: values[start:stop] for key, values in processed.by_token.items()}
            start = stop + 1

    def example(self, row: dict[str, Any]) -> Example:
        """Turns are tokenized apart, so that the labels are known. Images stay paths until a batch."""
        turns = list(turns_of(row, self._job.supervise))
        marked = [turn.text for turn in turns if IMAGE in turn.text and "images" in row]
        processed = self._of_marked_turns(marked, row.get("images", []))
        by_token: dict[str, list[int]] = {key: [] for key in self._images.names_by_token}
        labels: list[int] = []
        for turn in turns:
            if turn.text in marked:
                values = next(processed)
            else:
                ids = self._tokenizer(turn.text, add_special_tokens=False)["input_ids"]
                values = self._images.as_text([*ids, self._tokenizer.eos_token_id] if turn.is_answer else ids)
            for key, listed in by_token.items():
                listed += values[key]
            is_learnt = [
                turn.supervised and token not in self._images.markers for token in values["input_ids"]
            ]
            labels += [
                token if on else IGNORED for token, on in zip(values["input_ids"], is_learnt, strict=True)
            ]
        limit = self._job.length
        cut = {key: values[:limit] for key, values in (by_token | {"labels": labels}).items()}
        return cut | {"images": list(row.get("images", ()))}

    def _with_hidden_image(self, example: Example, image: Any) -> Example:
        """Where weights are sharded, a rank that leaves out the tower would keep the others waiting."""
        hidden = self._images.process(IMAGE, [image]).by_token
        size = len(hidden["input_ids"])
        hidden |= {"attention_mask": [0] * size, "labels": [IGNORED] * size}
        return example | {key: example[key] + values for key, values in hidden.items()}

    def __call__(self, examples: list[Example]) -> dict[str, torch.Tensor]:
        images = [list(map(open_image, example["images"])) for example in examples if example["images"]]
        if not images and self._job.world_size > 1:
            images = [[noise_image((64, 64))]]
            examples = [self._with_hidden_image(examples[0], images[0][0]), *examples[1:]]
        padding = {"input_ids": self._tokenizer.pad_token_id, "labels": IGNORED}
        batch = {
            key: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(example[key]) for example in examples], True, padding.get(key, 0)
            )
            for key in (*self._images.names_by_token, "labels")
        }
        return batch | (self._images.features(images) if images else {})
