"""Faults in GRPO, RLOO, KTO, a case's own loss, and other optimizers. No release is there to compare with."""

from benchmarks.faults.fault import Fault, after, around
from benchmarks.stacks import wheels
from benchmarks.stacks.cases import FACTORY, distillation, on_rollouts, with_optimizer, with_trl, zero
from benchmarks.stacks.wheels import append, replace

_GRPO = "trl/trainer/grpo_trainer.py"
_RLOO = "trl/trainer/rloo_trainer.py"
_KTO = "trl/trainer/kto_trainer.py"
_SHORT = {"max_completion_length": 32, "max_steps": 4}
_KTO_CASE = with_trl("kto", objective="kto", args={"beta": 0.5})
_BNB = "bitsandbytes/optim/optimizer.py"


def _fault(name, check, says, wheel, edits, case, **more):
    depth = more.pop("only_at", "standard")
    return Fault(name, check, wheel, edits, case | {"same-as": "none"}, only_at=depth, says=says, **more)


def _in_grpo(name, check, says, old, new, ranks=1, **args):
    case = on_rollouts("grpo", ranks=ranks, **_SHORT | args)
    return _fault(name, check, says, wheels.TRL, {_GRPO: replace(old, new)}, case)


def _in_rloo(name, check, old, new, **args):
    return _fault(
        name, check, "", wheels.TRL, {_RLOO: replace(old, new)}, on_rollouts("rloo", **_SHORT | args)
    )


def _in_update(name, rule, wheel, edits, case, **more):
    return _fault(name, "adapter.moved", f"as {rule} does", wheel, edits, case, **more)


_IN_ROLLOUTS = [
    _in_grpo(
        "grpo-negated",
        "grad.replay",
        "opposite way",
        "advantages = rewards - mean_grouped_rewards",
        "advantages = mean_grouped_rewards - rewards",
    ),
    _in_grpo(
        "grpo-takes-rank-0s-advantages",
        "grad.replay",
        "",
        "advantages = advantages[process_slice]",
        "advantages = advantages[: len(prompts)]",
        ranks=2,
    ),
    _in_grpo(
        "grpo-never-clips",
        "loss.replay",
        "",
        "per_token_loss = -torch.min(per_token_loss1, per_token_loss2)",
        "per_token_loss = -per_token_loss1",
        num_iterations=2,
    ),
    _in_grpo(
        "grpo-kl-against-itself",
        "loss.replay",
        "KL weight",
        'with use_adapter(model, adapter_name="ref" if "ref" in model.peft_config else None):',
        "if True:",
        beta=0.1,
    ),
    _in_grpo(
        "grpo-samples-at-temperature-1",
        "data.rollouts",
        "other probabilities",
        '"temperature": self.temperature,',
        '"temperature": 1.0,',
        temperature=0.7,
    ),
    _in_grpo(
        "grpo-completions-of-other-prompts",
        "data.rollouts",
        "not a prompt with the completion sampled for it",
        "completion_ids = prompt_completion_ids[:, prompt_length:]",
        "completion_ids = prompt_completion_ids[:, prompt_length:].roll(1, 0)",
    ),
    _in_grpo(
        "grpo-groups-too-small",
        "data.rollouts",
        "number of completions",
        "mini_repeat_count=self.num_generations,\n            batch_size=self.args.generation_batch_size // "
        "self.num_generations,",
        "mini_repeat_count=2,\n            batch_size=self.args.generation_batch_size // 2,",
    ),
    _fault(
        "grpo-learns-the-prompt",
        "data.rollouts",
        "Prompt tokens are learnt",
        wheels.TRL,
        {
            _GRPO: around(
                "GRPOTrainer._compute_loss",
                """
                inputs = dict(args[2])
                for part in ("ids", "mask"):
                    prompt, completion = inputs[f"prompt_{part}"], inputs[f"completion_{part}"]
                    inputs[f"prompt_{part}"] = prompt[:, :-3]
                    inputs[f"completion_{part}"] = torch.cat([prompt[:, -3:], completion], dim=1)
                return original(self, args[1], inputs)
                """,
            )
        },
        on_rollouts("grpo", **_SHORT),
        only_at="smoke",
    ),
    _fault(
        "trl-1.9.0",
        "grad.replay",
        "",
        "trl==1.9.0",
        {},
        on_rollouts("grpo", loss_type="dapo", steps_per_generation=4, **_SHORT),
        environment={
            "requirements": [
                wheels.TORCH,
                "transformers==5.15.0",
                "accelerate==1.15.0",
                "peft==0.21.0",
                "requests",
            ]
        },
        mended_in="trl==1.9.1",
    ),
    _fault(
        "rewards-all-equal",
        "data.rollouts",
        "proves nothing",
        wheels.TRL,
        {},
        on_rollouts("grpo", "constant", **_SHORT),
        status="not-run",
        control=on_rollouts("grpo", "length", **_SHORT),
    ),
    _in_rloo(
        "rloo-counts-itself-in-the-baseline",
        "grad.replay",
        "(grouped_sum - grouped_rewards) / (scorable_counts - 1)",
        "grouped_sum.expand_as(grouped_rewards).contiguous() / scorable_counts",
    ),
    _in_rloo("rloo-rewards-the-kl", "grad.replay", "rewards - self.beta * kl", "rewards + self.beta * kl"),
]
_IN_OTHER_LOSSES = [
    _fault(
        "kto-desirable-swapped",
        "grad.replay",
        "opposite way",
        wheels.TRL,
        {_KTO: replace('[example["label"] for', '[not example["label"] for')},
        _KTO_CASE,
    ),
    _fault(
        "kto-estimate-negated",
        "loss.replay",
        "",
        wheels.TRL,
        {_KTO: replace("kl = (KL_logps - ref_KL_logps)", "kl = (ref_KL_logps - KL_logps)")},
        _KTO_CASE,
    ),
    _fault(
        "factory-kto-ignores-a-weight",
        "loss.replay",
        "",
        wheels.LLAMAFACTORY,
        {"llamafactory/train/kto/trainer.py": replace("finetuning_args.kto_rejected_weight", "1.0")},
        FACTORY | {"args": {"stage": "kto", "kto_rejected_weight": 1.5}},
        environment={"requirements": wheels.LLAMAFACTORY_STACK},
    ),
    _fault(
        "kl-div-the-other-way",
        "loss.replay",
        "distillation",
        wheels.PEFT,
        {
            "peft/__init__.py": append(
                "import torch\n_kl_div = torch.nn.functional.kl_div\n"
                "torch.nn.functional.kl_div = lambda first, second, **more: _kl_div(second, first, **more)"
            )
        },
        distillation(),
    ),
    _fault(
        "logits-without-a-gradient",
        "grad.replay",
        "",
        wheels.TRANSFORMERS,
        {
            "transformers/trainer.py": after(
                "Trainer.compute_loss",
                "if isinstance(result, tuple):\n    result[1].logits = result[1].logits.detach()",
            )
        },
        distillation(),
    ),
]
_IN_UPDATES = [
    _in_update(
        "8-bit-adam-forgets-its-momentum",
        "AdamW",
        wheels.BITSANDBYTES,
        {_BNB: after("Optimizer2State.update_step", "self.state[args[2]]['absmax1'].zero_()")},
        {"args": {"optim": "adamw_bnb_8bit"}, "lora": {"r": 128, "lora_alpha": 128}},
    ),
    _in_update(
        "paged-adam-stays-at-step-1",
        "AdamW",
        wheels.BITSANDBYTES,
        {_BNB: after("Optimizer2State.update_step", "self.state[args[2]]['step'] = 0")},
        {"args": {"optim": "paged_adamw_32bit"}},
    ),
    _in_update(
        "lion-exchanges-its-betas",
        "Lion",
        wheels.LION,
        {"lion_pytorch/lion_pytorch.py": replace("wd, beta1, beta2):", "wd, beta2, beta1):")},
        with_optimizer("lion"),
    ),
    _in_update(
        "adafactor-forgets-its-columns",
        "Adafactor",
        wheels.TRANSFORMERS,
        {"transformers/optimization.py": replace("exp_avg_sq_col.mul_(beta2t)", "exp_avg_sq_col.mul_(0.01)")},
        {"args": {"optim": "adafactor"}},
    ),
    _in_update(
        "muon-without-nesterov",
        "Muon",
        wheels.LLAMAFACTORY,
        {"llamafactory/third_party/muon/muon.py": replace("g = g.add(buf, alpha=momentum)", "g = buf")},
        FACTORY | {"args": {"use_muon": True}},
        environment={"requirements": wheels.LLAMAFACTORY_STACK},
    ),
    _in_update(
        "sgd-steps-twice-as-far",
        "SGD",
        wheels.ACCELERATE,
        {
            "accelerate/optimizer.py": append(
                "import importlib\n_module = importlib.import_module('torch.optim.sgd')\n_sgd = _module.sgd\n"
                "_module.sgd = lambda *args, **more: _sgd(*args, **more | {'lr': 2 * more['lr']})"
            )
        },
        {"args": {"optim": "sgd", "learning_rate": 0.1}},
    ),
    _in_update(
        "masters-rounded-to-bf16",
        "AdamW",
        wheels.TRANSFORMERS,
        {
            "transformers/trainer.py": around(
                "Trainer._maybe_log_save_evaluate",
                """
                for part in self.model_wrapped.optimizer.single_partition_of_fp32_groups:
                    part.data.copy_(part.data.bfloat16())
                return original(*args, **kwargs)
                """,
            )
        },
        {"ranks": 2, "args": {"bf16": True, "deepspeed": zero(2) | {"bf16": {"enabled": True}}}},
        environment={"requirements": [pin for pin in wheels.ZERO_STACK if pin != wheels.TRANSFORMERS]},
    ),
]
FAULTS = [*_IN_ROLLOUTS, *_IN_OTHER_LOSSES, *_IN_UPDATES]
