"""The trainer recipe's rows as examples for each head, and the collator that batches them."""

from typing import Any

import transformers

from ..encoding import IGNORED, encode, turns_of
from ..job import Job

Row = dict[str, Any]
Example = dict[str, Any]


def _causal(job: Job, tokenizer: Any, row: Row) -> Example:
    def tokens_of(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    limit = job.length or tokenizer.model_max_length
    ids, labels = encode(row, tokens_of, tokenizer.eos_token_id, limit, job.supervise)
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}


def _seq2seq(job: Job, tokenizer: Any, row: Row) -> Example:
    """The encoder reads all before the last answer. To be timed, it reads as much as the decoder writes."""
    *earlier, answer = turns_of(row, "last-answer")
    source = answer.text if job.length else "".join(turn.text + "\n" * turn.is_answer for turn in earlier)
    example = dict(tokenizer(source, text_target=answer.text, truncation=True, max_length=job.length))
    if example["labels"][-1] != tokenizer.eos_token_id:
        example["labels"].append(tokenizer.eos_token_id)
    return example


def _sequence_classification(job: Job, tokenizer: Any, row: Row) -> Example:
    example = dict(tokenizer(row["text"], truncation=True, max_length=job.length))
    return example | {"labels": row["label"]}


def _token_classification(job: Job, tokenizer: Any, row: Row) -> Example:
    """A word's first token has its tag, and no other token is supervised."""
    encoding = tokenizer(row["tokens"], is_split_into_words=True, truncation=True, max_length=job.length)
    words = encoding.word_ids()
    labels = [
        IGNORED if word is None or word == previous else row["labels"][word]
        for previous, word in zip([None, *words], words, strict=False)
    ]
    return dict(encoding) | {"labels": labels}


_EXAMPLES = {
    "causal": _causal,
    "seq2seq": _seq2seq,
    "sequence-classification": _sequence_classification,
    "token-classification": _token_classification,
}
_COLLATORS = {
    "causal": "DataCollatorForSeq2Seq",
    "seq2seq": "DataCollatorForSeq2Seq",
    "sequence-classification": "DataCollatorWithPadding",
    "token-classification": "DataCollatorForTokenClassification",
}


def examples_of(job: Job, tokenizer: Any, rows: list[Row]) -> list[Example]:
    """Leaves out the rows whose answer lies past the model's length, unless they are only timed."""
    examples = [_EXAMPLES[job.head](job, tokenizer, row) for row in rows]
    if job.length or job.head != "causal":
        return examples
    return [example for example in examples if set(example["labels"]) != {IGNORED}]


def collator_for(job: Job, tokenizer: Any, model: Any) -> Any:
    options = {"model": model} if job.head == "seq2seq" else {}
    return getattr(transformers, _COLLATORS[job.head])(tokenizer, **options)


def count_classes(rows: list[Row]) -> int:
    labels = [label for row in rows for label in (row["labels"] if "labels" in row else [row["label"]])]
    return max(2, 1 + max(labels))
