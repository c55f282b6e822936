"""What a script's own text names.

A script may choose things that its case does not state, and some of them rule a check out. The wheel cannot
be asked which were chosen, since it may have chosen them itself. So an excuse needs the word in the text.
"""

import re

ANY_START = "own-start"
_PATTERNS = {
    **{name: f"(?i){name}" for name in ("pissa", "olora", "loftq", "corda", "orthogonal", "lora_ga", "mica")},
    "false": r"(?i)init_(lora_)?weights\W+false",
    "init_lora_weights": r"init_(lora_)?weights",
    ANY_START: (
        r"lora_B\b|PeftModel\w*\.from_pretrained|load_adapter|set_peft_model_state_dict|adapter_name_or_path"
        r"|--adapters\b|replace_lora_weights"
    ),
    "adapter": r"(?i)lora|peft|adapter",
    "causal-head": r"ForCausalLM|LMHeadModel",
    "seq2seq-head": r"ForSeq2SeqLM|ForConditionalGeneration",
    "classification-head": r"For(Sequence|Token)Classification",
    "wrapped": r"""["'= ]wrapped["'\s]""",
    "bfd_split": r"bfd_split",
    "bfd-requeue": r"bfd-requeue",
    "save_only_model": r"save_only_model",
    "ignore_data_skip": r"ignore_data_skip",
    # Whatever could end a loop within an epoch, or take only some of the rows.
    "own-end": (
        r"(?i)(?<!accumulation)_steps\b|\bsteps\b|\bbreak\b|islice|\bnext\(|\[:\s*\w+\]|\)\[\d+\]"
        r"|for (step|_|i) in range\(|while "
    ),
    # Read from a mapping, as from the arguments that a script is handed.
    **{name: rf"""(\[|get\()["']{name}["']""" for name in ("num_train_epochs", "max_steps")},
}
STARTS = ("pissa", "olora", "loftq", "corda", "orthogonal", "lora_ga", "mica", "false")
_CONFIG_CLASS = re.compile(r"\b([A-Z]\w*)Config\b")
CONFIG = "config:"
STARTS_AT_ZERO = ("true", "gaussian", "eva")
CONFIG_NAMES = {"P_TUNING": "promptencoder"}
"""For the kinds of adapter whose config class is named otherwise."""
READ_QUANTISERS = {"bitsandbytes"}
UNREAD_QUANTISERS = {"torchao", "hqq", "quanto", "eetq", "gptq", "awq", "higgs", "fpquant"}
"""Those whose weights the layer reference cannot read, by their config classes."""


def mentions_in(text: str) -> list[str]:
    words = [name for name, pattern in _PATTERNS.items() if re.search(pattern, text)]
    return sorted({*words, *(CONFIG + name.lower() for name in _CONFIG_CLASS.findall(text))})
