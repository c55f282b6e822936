# yaml-language-server: $schema=https://raw.githubusercontent.com/org/train-acceptance/v1/contracts/config.schema.json
environment:
  python: "3.11"
  # The wheel must also install and import with none of the pins that you add here.
  as-user: true
  # The workflow takes torch's small CPU build on a hosted runner. To take it everywhere:
  # torch-backend: cpu
cases:
  llama: &llama
    recipe: trainer
    model: tiny:llama # or a hub id, or a folder
    ranks: 2
    device: cpu
    depth: full
  # The same steps, each as one batch on one rank. The two cases must train alike.
  one-batch:
    <<: *llama
    same-as: llama
    ranks: 1
    depth: standard
    args: {per_device_train_batch_size: 8, gradient_accumulation_steps: 1}
publish:
  # No case installs these. Each must have the Python files of the tested wheel, and every report lists them.
  # If the sdist cannot be built where the cases run, add "*.tar.gz".
  untested:
    - "*_aarch64.whl"
    - "*-musllinux_*"
    - "*-macosx_*"
    - "*-win*.whl"
    - "*-cp39-*"
    - "*-cp310-*"
    - "*-cp312-*"
    - "*-cp313-*"
    - "*-cp314-*"
    - "*-cp315-*"
    - "*-cp3??t-*"
