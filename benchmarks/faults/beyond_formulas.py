"""Faults that no formula covers. Only a comparison with a release, or with another case, shows them."""

from benchmarks.faults.fault import Fault, after
from benchmarks.stacks.cases import split, with_trainer, with_trl
from benchmarks.stacks.wheels import (
    BITSANDBYTES,
    PEFT,
    SCHEDULE_FREE,
    TORCH,
    TRANSFORMERS,
    TRL,
    replace,
)

CUSTOM = {"objective": "custom"}
GRPO = with_trl("grpo", **CUSTOM, args={"num_generations": 2, "max_completion_length": 8, "max_steps": 4})
_GRPO_TRAINER = "trl/trainer/grpo_trainer.py"


def _fault(name, says, wheel, edits, case, depth="standard", **more):
    return Fault(name, "same.release", wheel, edits, case, only_at=depth, says=says, **more)


FAULTS = [
    _fault(
        "grpo-advantages-negated",
        "in the gradient at step 2",  # The first step's rewards are all equal.
        TRL,
        {
            _GRPO_TRAINER: replace(
                "advantages = rewards - mean_grouped_rewards", "advantages = mean_grouped_rewards - rewards"
            )
        },
        GRPO,
    ),
    _fault(
        "grpo-samples-too-cold",
        "in the batches at step 1",
        TRL,
        {"trl/trainer/grpo_config.py": after("GRPOConfig.__post_init__", "self.temperature /= 2")},
        GRPO,
    ),
    _fault(
        "kto-labels-swapped",
        "in the gradient at step 1",
        TRL,
        {"trl/trainer/kto_trainer.py": replace('[example["label"] for', '[not example["label"] for')},
        with_trl("kto", **CUSTOM),
    ),
    _fault(
        "8-bit-adam-without-momentum",
        "in the update at step 2",
        BITSANDBYTES,
        {
            "bitsandbytes/optim/optimizer.py": after(
                "Optimizer2State.update_step", "self.state[args[2]]['state1'].zero_()"
            )
        },
        CUSTOM | {"args": {"optim": "adamw_bnb_8bit"}},
    ),
    _fault(
        "schedule-free-without-z",
        "in the update at step 2",
        SCHEDULE_FREE,
        {"schedulefree/adamw_schedulefree.py": replace("torch._foreach_sub_(z, grad, alpha=lr)", "pass")},
        CUSTOM | {"args": {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}},
    ),
    _fault(
        "olmo2-rotates-too-slowly",
        "in the loss at step 1",
        TRANSFORMERS,
        {"transformers/models/olmo2/modeling_olmo2.py": replace("inv_freq = 1.0 / (", "inv_freq = 0.5 / (")},
        CUSTOM | {"model": "tiny:olmo2"},
        "smoke",
    ),
    _fault(
        "saved-under-other-keys",
        "in the saved files",
        PEFT,
        {
            "peft/peft_model.py": after(
                "get_peft_model_state_dict",
                "result = {key.replace('lora_A', 'lora_down'): value for key, value in result.items()}",
            )
        },
        with_trainer(**CUSTOM, offers=["data", "chat"]),
    ),
    Fault(
        "transformers-4.45.2-against-one-batch",
        "same.case",
        "transformers==4.45.2",
        case=CUSTOM | split(2, 2, max_steps=1) | {"same-as": "whole"},
        others={"whole": CUSTOM | split(4, 1) | {"depth": "smoke", "same-as": "none"}},
        environment={"requirements": [TORCH, "accelerate==1.1.1", "peft==0.14.0"]},
        only_at="smoke",
        says="in the loss at step 1",
        mended_in="transformers==4.46.3",
    ),
]
