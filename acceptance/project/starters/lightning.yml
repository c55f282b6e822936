  requirements: [transformers, peft]
cases:
  trainer:
    recipe: script
    script: acceptance_train.py
    offers: [model, data, peft, shuffle]
    objective: batch-mean # Lightning averages each micro-batch by itself
    model: tiny:llama # or a hub id, or a folder
    ranks: <ranks>
    device: <device>
    depth: full
