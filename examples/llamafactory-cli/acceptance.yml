# train-acceptance run --config examples/llamafactory-cli/acceptance.yml --from-index llamafactory==0.9.5
environment:
  requirements: [torch==2.9.1, torchvision==0.24.1, torchaudio==2.9.1]
cases:
  cli:
    recipe: script
    script: >-
      llamafactory-cli train --model_name_or_path {model} --output_dir {output}
      --dataset_dir {dataset_dir} --dataset acceptance --do_train --stage sft --template default
      --logging_steps 1 --report_to none {args}
    offers: [model, data, peft, shuffle, resume, chat, ranks]
    args: {use_cpu: true}
    environment:
      env: {FORCE_TORCHRUN: "1"}  # With several GPUs, it starts its ranks without being told.
    model: tiny:qwen3
    ranks: 2
    device: cpu
