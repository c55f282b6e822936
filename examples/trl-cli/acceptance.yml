# train-acceptance run --config examples/trl-cli/acceptance.yml --from-index trl==1.20.0
environment:
  requirements: [torch==2.13.0]
cases:
  cli:
    recipe: script
    script: >-
      trl sft --nproc_per_node {ranks} --model_name_or_path {model} --output_dir {output}
      --dataset_name {data_folder} --use_peft --logging_steps 1 --report_to none {args}
    offers: [model, data, peft, shuffle, resume, chat, template, ranks]
    args: {use_cpu: true, bf16: false}
    supervise: all
    model: tiny:qwen3
    ranks: 2
    device: cpu
