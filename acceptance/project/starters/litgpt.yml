  # litgpt imports it, and does not declare it.
  requirements: [requests]
cases:
  lora: &lora
    recipe: script
    script: acceptance_train.py
    offers: [model, data, shuffle]
    objective: batch-mean # litgpt averages each micro-batch by itself
    model: tiny:llama # or a hub id or a folder of that family
    device: <device>
    depth: standard # `full` compares with a model of transformers', which litgpt does not install
  # The same steps, with a validation after each second one. The two cases must train alike.
  validating:
    <<: *lora
    same-as: lora
    script: acceptance_train.py --eval.interval 2
