# train-acceptance run --config examples/matrix/acceptance.yml --from-index llamafactory==0.9.5 --case lf-mixtral-dpo-ddp
environment:
  requirements: [torch==2.9.1, torchvision==0.24.1, torchaudio==2.9.1, deepspeed==0.20.3, setuptools]
cases:
  lf:
    recipe: llamafactory
    ranks: 2
    device: cpu
    matrix:
      model: [tiny:llama, tiny:mixtral, tiny:gemma2]
      method:
        lora: {}
        full: {trains: all}
        dpo: {args: {stage: dpo}}
      layout:
        ddp: {}
        zero2: {args: {deepspeed: zero2.json}}
      exclude:
        - {model: tiny:mixtral, method: full}
