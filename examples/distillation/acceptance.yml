environment:
  requirements: [torch, transformers, accelerate, peft]
cases:
  distil:
    recipe: script
    script: train.py
    reference-loss: losses.py:distillation
    objective: token-mean # How the micro-batches of a step are averaged.
    offers: [model, data, peft, shuffle, chat, template]
    supervise: last-answer
    model: tiny:llama
    device: cpu
