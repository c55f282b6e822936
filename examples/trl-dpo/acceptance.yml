# train-acceptance run --config examples/trl-dpo/acceptance.yml --from-index trl==1.20.0
environment:
  requirements: [torch==2.13.0]
cases:
  dpo:
    recipe: script
    script: train.py
    offers: [model, data, peft, shuffle, resume, chat, template]
    objective: dpo
    args: {beta: 0.2, loss_type: sigmoid}
    model: tiny:qwen3
    ranks: 2
    device: cpu
