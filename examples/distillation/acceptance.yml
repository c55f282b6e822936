# train-acceptance run --config examples/distillation/acceptance.yml --from-index peft==0.22.0
environment:
  requirements: [torch==2.13.0, transformers==5.27.1, accelerate==1.16.0]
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
