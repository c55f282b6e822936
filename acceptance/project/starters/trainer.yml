cases:
  llama: &llama
    recipe: trainer
    model: tiny:llama # or a hub id, or a folder
    ranks: <ranks>
    device: <device>
    depth: full
  # The same steps, each as one batch on one rank. The two cases must train alike.
  one-batch:
    <<: *llama
    same-as: llama
    ranks: 1
    depth: standard
    args: {per_device_train_batch_size: <step_rows>, gradient_accumulation_steps: 1}
