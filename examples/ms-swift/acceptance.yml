# train-acceptance run --config examples/ms-swift/acceptance.yml --from-index ms-swift==4.6.0
environment:
  requirements: [torch==2.13.0, msgspec]
cases:
  cli:
    recipe: script
    script: >-
      swift sft --model {model} --model_type qwen2 --template qwen --dataset {data} --output_dir {output}
      --torch_dtype float32 --logging_steps 1 --report_to none {args}
    offers: [model, data, peft, shuffle, resume, chat]
    args: {use_cpu: true, bf16: false, fp16: false}
    model: tiny:qwen2
    device: cpu
  grpo:
    recipe: script
    script: >-
      swift rlhf --rlhf_type grpo --model {model} --model_type qwen2 --template qwen --dataset {data}
      --output_dir {output} --external_plugins rewards.py --reward_funcs built_in --lora_dropout 0
      --torch_dtype float32 --logging_steps 1 --report_to none {args}
    objective: grpo
    args: {use_cpu: true, bf16: false, fp16: false, seed: 1, max_steps: 3, gradient_accumulation_steps: 1}
    model: tiny:qwen2
    device: cpu
