# The released llamafactory wheel, on two CPU ranks, with every check of the full depth.
environment:
  python: "3.12"
  # LLaMA-Factory needs all three, and an installer left to itself picks versions that do not match.
  requirements: [torch==2.9.1, torchvision==0.24.1, torchaudio==2.9.1]
cases:
  qwen3:
    recipe: llamafactory
    model: tiny:qwen3
    ranks: 2
    device: cpu
    depth: full
