# train-acceptance run --config examples/ms-swift/acceptance.yml --from-index ms-swift==4.6.0
environment:
  requirements: [torch==2.13.0]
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
