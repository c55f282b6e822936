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
  dpo: &other
    recipe: script
    script: >-
      -m trl.scripts.dpo --model_name_or_path {model} --output_dir {output}
      --dataset_name {data_folder} --use_peft --lora_dropout 0
      --logging_steps 1 --report_to none {args}
    objective: dpo
    offers: [model, data, peft, shuffle, resume, chat, template]
    args: {use_cpu: <on_cpu>, bf16: false}
    model: tiny:qwen3
    ranks: <ranks>
    device: <device>
    depth: standard
  kto:
    <<: *other
    script: >-
      -m trl.scripts.kto --model_name_or_path {model} --output_dir {output}
      --dataset_name {data_folder} --use_peft --lora_dropout 0
      --logging_steps 1 --report_to none {args}
    objective: kto
  grpo:
    <<: *other
    script: >-
      -m trl.scripts.grpo --model_name_or_path {model} --output_dir {output}
      --dataset_name {data_folder} --use_peft --lora_dropout 0 --reward_funcs train_acceptance.reward
      --logging_steps 1 --report_to none {args}
    objective: grpo
    # Two iterations and a KL term, so that clipping and the reference policy are judged too.
    args: {use_cpu: <on_cpu>, bf16: false, num_iterations: 2, epsilon: 0.05, beta: 0.04}
