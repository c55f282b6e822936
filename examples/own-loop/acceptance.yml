environment:
  requirements: [torch==2.13.0, tokenizers, numpy]
cases:
  own:
    recipe: script
    script: train.py
    offers: [data]
    model: tiny:llama # only its tokenizer is used
    device: cpu
    depth: standard
