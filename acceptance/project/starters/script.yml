cases:
  llama:
    recipe: script
    script: acceptance_train.py
    offers: [model, data, peft, shuffle, resume, chat, template]
    supervise: last-answer
    model: tiny:llama # or a hub id, or a folder
    ranks: <ranks>
    device: <device>
    depth: full
