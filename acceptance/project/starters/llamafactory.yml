  # LLaMA-Factory needs all three, and an installer left to itself picks versions that do not match.
  requirements: [torch==2.9.1, torchvision==0.24.1, torchaudio==2.9.1]
cases:
  llama: &llama
    recipe: llamafactory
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
