# train-acceptance run --config examples/trl/acceptance.yml --from-index trl==1.20.0
environment:
  requirements: [torch==2.13.0]
cases:
  trl:
    recipe: script
    script: train.py --model {model} --data {data} --output {output}
    offers: [model, data, peft, shuffle, resume, length]
    model: tiny:qwen3
    ranks: 2
    device: cpu
