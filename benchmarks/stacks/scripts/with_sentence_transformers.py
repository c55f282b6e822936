"""Fine-tunes a sentence embedding model on the rows' prompts and answers, as its documentation does."""

import json
import os
from pathlib import Path

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

MODEL, DATA, OUTPUT = (os.environ[f"TRAIN_ACCEPTANCE_{name}"] for name in ("MODEL", "DATA", "OUTPUT"))
ARGS = json.loads(os.environ["TRAIN_ACCEPTANCE_ARGS"])

rows = map(json.loads, Path(DATA).read_text().splitlines())
pairs = Dataset.from_list([{"anchor": row["instruction"], "positive": row["output"]} for row in rows])
model = SentenceTransformer(MODEL, device="cpu")
arguments = SentenceTransformerTrainingArguments(
    OUTPUT, use_cpu=True, logging_steps=1, save_strategy="no", **ARGS
)
SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)).train()
model.save_pretrained(OUTPUT)
