# train-acceptance run --config examples/fsdp2/acceptance.yml --from-index peft==0.22.0
environment:
  requirements: [torch==2.13.0]
cases:
  fsdp2:
    recipe: script
    script: train.py
    offers: [model, data, peft, shuffle, resume, length]
    sharding: fsdp2
    model: tiny:llama
    ranks: 2
    device: cpu
