"""Faults in what a case states: rates, the adapter's places, the objective and the evaluation."""

from benchmarks.faults.fault import Fault, after, around
from benchmarks.stacks.cases import FACTORY, with_trainer
from benchmarks.stacks.wheels import (
    ACCELERATE,
    LLAMAFACTORY,
    LLAMAFACTORY_STACK,
    PEFT,
    TORCH,
    TRANSFORMERS,
    replace,
)

_TRAINER, _SCHEDULES = "transformers/trainer.py", "transformers/optimization.py"
_TUNERS, _LAYER = "peft/tuners/tuners_utils.py", "peft/tuners/lora/layer.py"
_FACTORY_STACK = {"requirements": LLAMAFACTORY_STACK}
_EVALUATES = {"args": {"eval_strategy": "epoch", "per_device_eval_batch_size": 3}}
_OF_2025 = {"requirements": [TORCH, "transformers==5.15.0", "accelerate==1.15.0"]}


def _setup(name, says, wheel, edits, case, depth="smoke", **more):
    return Fault(name, "setup.effective", wheel, edits, case, only_at=depth, says=says, **more)


def _moved(name, says, wheel, edits, case):
    return Fault(name, "adapter.moved", wheel, edits, case, only_at="smoke", says=says)


def _standard(name, check, says, wheel, edits, case, **more):
    return Fault(name, check, wheel, edits, case, only_at="standard", says=says, **more)


def _each_group(change):
    return {_TRAINER: after("Trainer.create_optimizer", f"for group in result.param_groups:\n    {change}")}


OPTIMIZERS = [
    _setup(
        "rate-far-too-small-under-warm-up",
        "peak learning rate",
        TRANSFORMERS,
        _each_group("group['lr'] *= 1e-5"),
        {"args": {"warmup_steps": 2, "max_steps": 3}},
    ),
    _setup(
        "warm-up-ends-early",
        "at step 2",
        TRANSFORMERS,
        {"transformers/training_args.py": after("TrainingArguments.get_warmup_steps", "result -= 1")},
        with_trainer(args={"warmup_steps": 0.5, "max_steps": 6, "lr_scheduler_type": "cosine"}),
    ),
    _setup(
        "floor-of-the-schedule-ignored",
        "at step 2",
        TRANSFORMERS,
        {_SCHEDULES: replace("factor = factor * (1 - min_lr_rate) + min_lr_rate", "pass")},
        {
            "args": {
                "max_steps": 3,
                "lr_scheduler_type": "cosine_with_min_lr",
                "lr_scheduler_kwargs": {"min_lr": 2e-4},
            }
        },
    ),
    _setup(
        "script-gets-another-rate",
        "peak learning rate",
        TRANSFORMERS,
        _each_group("group['lr'] /= 10"),
        with_trainer(),
    ),
    _moved(
        "second-beta-ignored",
        "beta 2",
        TRANSFORMERS,
        _each_group("group['betas'] = (0.8, 0.999)"),
        {"args": {"adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-6}},
    ),
    _moved(
        "biases-decay",
        "weight decay",
        TRANSFORMERS,
        _each_group("group['weight_decay'] = self.args.weight_decay"),
        {"model": "tiny:qwen2", "lora": {"bias": "all"}, "args": {"weight_decay": 0.1}},
    ),
    _setup(
        "loraplus-raises-the-wrong-factor",
        "lora_",
        LLAMAFACTORY,
        {
            "llamafactory/train/trainer_utils.py": replace(
                'elif "lora_B" in name or', 'elif "lora_A" in name or'
            )
        },
        FACTORY | {"args": {"loraplus_lr_ratio": 4}},
        environment=_FACTORY_STACK,
    ),
    _setup(
        "peft-0.20.0-loraplus-embedding",
        "lora_embedding",
        "peft==0.20.0",
        {},
        with_trainer("loraplus", rates={"lora_embedding_*": 1e-4, "lora_B": 4e-3, "*": 1e-3})
        | {"lora": {"target_modules": ["embed_tokens", "q_proj"]}},
        environment=_OF_2025,
        mended_in="peft==0.21.0",
    ),
    Fault(
        "one-group-steps-at-anothers-rate",
        "adapter.moved",
        ACCELERATE,
        {
            "accelerate/optimizer.py": after(
                "AcceleratedOptimizer.step",
                "for tensor in self.param_groups[-1]['params'] + self.param_groups[-2]['params']:\n"
                "    tensor.data.mul_(0.5)",
            )
        },
        with_trainer("loraplus"),
        only_at="smoke",
        says="as AdamW does",
    ),
    _moved(
        "sgd-skips-one-matrix",
        "1 of 28 adapter tensors never changed",
        ACCELERATE,
        {
            "accelerate/optimizer.py": around(
                "AcceleratedOptimizer.step",
                "matrix = self.param_groups[0]['params'][0]\n"
                "before = matrix.data.clone()\n"
                "original(*args, **kwargs)\n"
                "matrix.data.copy_(before)",
            )
        },
        {"args": {"optim": "sgd", "learning_rate": 0.05, "max_steps": 3}},
    ),
]

ADAPTERS = [
    _setup(
        "rank-pattern-ignored",
        "rank of model.layers.1.self_attn.q_proj",
        PEFT,
        {
            "peft/tuners/lora/model.py": replace(
                "lora_config.rank_pattern.get(r_key, lora_config.r)", "lora_config.r"
            )
        },
        {"lora": {"rank_pattern": {"layers.1.self_attn.q_proj": 4}, "alpha_pattern": {"v_proj": 6}}},
    ),
    _setup(
        "layer-list-ignored",
        "on model.layers.0",
        PEFT,
        {_TUNERS: replace("if is_using_layer_indexes and target_module_found", "if False")},
        {"lora": {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]}},
    ),
    _setup(
        "exclusion-ignored",
        "on model.layers.0.mlp.down_proj",
        PEFT,
        {_TUNERS: replace('if hasattr(config, "exclude_modules") and config.exclude_modules:', "if False:")},
        {"lora": {"exclude_modules": r".*\.0\.mlp\.down_proj"}},
    ),
    _setup(
        "modules-to-save-ignored",
        "not trained whole",
        PEFT,
        {"peft/tuners/lora/config.py": after("LoraConfig.__post_init__", "self.modules_to_save = None")},
        {"lora": {"modules_to_save": ["lm_head"]}},
    ),
    _setup(
        "all-linear-takes-the-head",
        "on lm_head",
        PEFT,
        {_TUNERS: replace("linear_module_names -= module_names_to_exclude", "pass")},
        {},
    ),
    _standard(
        "pissa-leaves-the-base-whole",
        "base.loaded",
        "differ from the model's files",
        PEFT,
        {
            _LAYER: around(
                "LoraLayer.pissa_init",
                "weight = self.get_base_layer().weight\nwhole = weight.data.clone()\n"
                "original(*args, **kwargs)\nself.get_base_layer().weight.data = whole",
            )
        },
        {"lora": {"init_lora_weights": "pissa"}, "args": {"learning_rate": 1e-4}},
    ),
    _standard(
        "peft-0.20.0-pissa-export",
        "adapter.moved",
        "changed nothing",
        "peft==0.20.0",
        {},
        with_trainer(
            "pissa", args={"save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": True}
        ),
        environment=_OF_2025,
        mended_in="peft==0.21.0",
    ),
    _standard(
        "idle-adapter-drifts",
        "base.frozen",
        "spare",
        PEFT,
        {
            _LAYER: after(
                "Linear.forward", "if self.training:\n    self.lora_A['spare'].weight.data.mul_(0.99)"
            )
        },
        with_trainer("idle-adapter"),
    ),
    Fault(
        "transformers-4.57.6-second-adapter",
        "resume.state",
        "transformers==4.57.6",
        case=with_trainer("idle-adapter"),
        environment={"requirements": [TORCH, "accelerate==1.12.0", "peft==0.18.1"]},
        only_at="full",
        mended_in=TRANSFORMERS,
    ),
]

OBJECTIVES = [
    _standard(
        "smoothing-ignored",
        "loss.replay",
        "label smoothing",
        TRANSFORMERS,
        {_TRAINER: after("Trainer.__init__", "self.label_smoother = None")},
        {"args": {"label_smoothing_factor": 0.1}},
    ),
    _standard(
        "noise-of-another-size",
        "loss.replay",
        "NEFTune",
        TRANSFORMERS,
        {
            "transformers/integrations/neftune.py": replace(
                "output.size(1) * output.size(2)", "output.size(2)"
            )
        },
        {"args": {"neftune_noise_alpha": 5}},
    ),
    _standard(
        "llamafactory-0.9.5-smoothing-under-accumulation",
        "loss.replay",
        "label smoothing",
        LLAMAFACTORY,
        {},
        FACTORY | {"args": {"label_smoothing_factor": 0.1}},
        environment=_FACTORY_STACK,
        control={"args": {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 1}},
    ),
    _standard(
        "transformers-5.27.1-router-loss-on-two-ranks",
        "loss.replay",
        "a router's loss",
        TRANSFORMERS,
        {},
        with_trainer("router-loss", model="tiny:qwen3-moe", ranks=2, args={"gradient_accumulation_steps": 1}),
        control={"ranks": 1},
    ),
    _standard(
        "evaluates-with-dropout",
        "eval.replay",
        "reported evaluation loss",
        TRANSFORMERS,
        {_TRAINER: around("Trainer.prediction_step", "args[1].train()\nreturn original(*args, **kwargs)")},
        _EVALUATES | {"lora": {"lora_dropout": 0.3}},
    ),
    _standard(
        "evaluates-on-the-training-rows",
        "eval.replay",
        "trained on",
        TRANSFORMERS,
        {_TRAINER: after("Trainer.__init__", "self.eval_dataset = self.train_dataset")},
        _EVALUATES,
    ),
    _standard(
        "validation-rows-are-trained-on",
        "eval.replay",
        "trained on",
        LLAMAFACTORY,
        {"llamafactory/data/data_utils.py": replace('split_result["train"]', "dataset")},
        FACTORY | {"args": _EVALUATES["args"] | {"val_size": 0.25}},
        environment=_FACTORY_STACK,
    ),
]

FAULTS = [*OPTIMIZERS, *ADAPTERS, *OBJECTIVES]
