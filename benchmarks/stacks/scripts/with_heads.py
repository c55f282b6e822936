"""with_heads.py HEAD: peft's documented recipes for seq2seq, sequences and tokens, under a plain Trainer."""

import json
import os
import sys
from pathlib import Path

import transformers
from peft import LoraConfig, get_peft_model

HEAD = sys.argv[1]
MODEL, DATA, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
ARGS = json.loads(os.environ["TRAIN_ACCEPTANCE_ARGS"])


def tagged(words, tags):
    encoding = tokenizer(words, is_split_into_words=True)
    return dict(encoding, labels=[-100 if word is None else tags[word] for word in encoding.word_ids()])


def example(number, row):
    """Rows without classes get made-up ones."""
    if HEAD == "seq2seq":
        return dict(tokenizer(row["instruction"], text_target=row["output"]))
    if HEAD == "sequences":
        return dict(tokenizer(row.get("text") or row["instruction"]), labels=row.get("label", number % 2))
    words = row.get("tokens") or row["instruction"].split()
    return tagged(words, row.get("labels") or [len(word) % 3 for word in words])


transformers.set_seed(ARGS["seed"])
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
if HEAD == "seq2seq":
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    task, collator = "SEQ_2_SEQ_LM", transformers.DataCollatorForSeq2Seq(tokenizer)
elif HEAD == "sequences":
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=3)
    task, collator = "SEQ_CLS", transformers.DataCollatorWithPadding(tokenizer)
else:
    model = transformers.AutoModelForTokenClassification.from_pretrained(MODEL, num_labels=3)
    task, collator = "TOKEN_CLS", transformers.DataCollatorForTokenClassification(tokenizer)
rows = map(json.loads, Path(DATA).read_text().splitlines())
trainer = transformers.Trainer(
    get_peft_model(model, LoraConfig(task_type=task, r=8, lora_alpha=24)),
    transformers.TrainingArguments(OUTPUT, use_cpu=True, logging_steps=1, save_strategy="no", **ARGS),
    collator,
    [example(number, row) for number, row in enumerate(rows)],
)
trainer.train()
trainer.save_model()
