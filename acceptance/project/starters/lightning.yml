  requirements: [transformers, peft]
cases:
  trainer: &trainer
    recipe: script
    script: acceptance_train.py
    offers: [model, data, peft, shuffle]
    objective: batch-mean # Lightning averages each micro-batch by itself
    model: tiny:llama # or a hub id, or a folder
    ranks: <ranks>
    device: <device>
    depth: full
  # The same steps, with activations computed again in the backward pass. The two cases must train alike.
  checkpointed:
    <<: *trainer
    same-as: trainer
    depth: standard
    args: {gradient_checkpointing: true}
