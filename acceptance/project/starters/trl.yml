cases:
  sft: &sft
    recipe: script
    script: >-
      -m trl.scripts.sft --model_name_or_path {model} --output_dir {output}
      --dataset_name {data_folder} --use_peft --lora_dropout 0
      --logging_steps 1 --report_to none {args}
    offers: [model, data, peft, shuffle, resume, chat, template]
    args: {use_cpu: <on_cpu>, bf16: false}
    supervise: all # TRL's default for conversations
    model: tiny:qwen3 # or a hub id, or a folder
    ranks: <ranks>
    device: <device>
    depth: full
  # The same steps, each as one batch on one rank. The two cases must train alike.
  one-batch:
    <<: *sft
    same-as: sft
    ranks: 1
    depth: standard
    args: {use_cpu: <on_cpu>, bf16: false, per_device_train_batch_size: <step_rows>, gradient_accumulation_steps: 1}
