  # LLaMA-Factory needs all three, and an installer left to itself picks versions that do not match.
  requirements: [torch==2.9.1, torchvision==0.24.1, torchaudio==2.9.1]
cases:
  llama:
    recipe: llamafactory
    model: tiny:llama # or a hub id, or a folder
    ranks: <ranks>
    device: <device>
    depth: full
