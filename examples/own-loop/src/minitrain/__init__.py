"""A small training library: a language model, and a loop that trains it."""

import torch
from torch import nn
from torch.nn import functional


class LanguageModel(nn.Module):
    def __init__(self, vocabulary_size, width=32):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocabulary_size)

    def forward(self, tokens):
        states, _ = self.memory(self.embedding(tokens))
        return self.head(states)


def fit(model, batches, learning_rate):
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    for tokens, labels in batches:
        logits = model(tokens)
        loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
