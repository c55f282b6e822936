"""Faults in preference training, in training the model's own weights, and under ZeRO."""

from benchmarks.faults.fault import Fault, after, around
from benchmarks.stacks.cases import FACTORY, with_trl, zero
from benchmarks.stacks.wheels import (
    LLAMAFACTORY,
    LLAMAFACTORY_STACK,
    TRANSFORMERS,
    TRL,
    ZERO_STACK,
    replace,
)

_TRAINER, _MODELS = "transformers/trainer.py", "transformers/modeling_utils.py"
_DPO = "llamafactory/train/dpo/trainer.py"
_FACTORY = {"environment": {"requirements": LLAMAFACTORY_STACK}}


def _fault(name, check, says, wheel, edits, case, depth="standard", **more):
    return Fault(name, check, wheel, edits, case, only_at=depth, says=says, **more)


def _in_factory(name, check, says, edits, depth="standard", **args):
    return _fault(name, check, says, LLAMAFACTORY, edits, FACTORY | {"args": args}, depth, **_FACTORY)


def _under_zero(name, check, says, wheel, edits, stage, depth="standard", **args):
    case = {"ranks": 2, "args": {"deepspeed": zero(stage), **args}}
    others = {"requirements": [pin for pin in ZERO_STACK if pin != wheel]}
    return _fault(name, check, says, wheel, edits, case, depth, environment=others)


PAIRS = [
    _in_factory(
        "chosen-and-rejected-exchanged",
        "loss.replay",
        "chosen and rejected exchanged",
        {
            "llamafactory/data/collator.py": replace(
                'for key in ("chosen", "rejected"):', 'for key in ("rejected", "chosen"):'
            )
        },
        stage="dpo",
    ),
    _in_factory(
        "reference-is-the-policy",
        "loss.replay",
        "a reference that moves",
        {_DPO: replace("self.accelerator.unwrap_model(model).disable_adapter()", "nullcontext()")},
        stage="dpo",
    ),
    _fault(
        "beta-ignored",
        "loss.replay",
        "beta of 0.5",
        TRL,
        {"trl/trainer/dpo_trainer.py": after("DPOTrainer.__init__", "self.beta = 0.1")},
        with_trl("dpo", objective="dpo", args={"beta": 0.5}),
    ),
    _in_factory(
        "rejected-side-detached",
        "grad.replay",
        "not that of the objective",
        {
            _DPO: after(
                "CustomDPOTrainer.concatenated_forward",
                "result['rejected_logps'] = result['rejected_logps'].detach()",
            )
        },
        stage="dpo",
        pref_loss="simpo",
    ),
    _in_factory(
        "reward-read-at-the-padding",
        "loss.replay",
        "reward loss",
        {
            "llamafactory/train/rm/trainer.py": replace(
                "rejected_masks.sum(dim=-1, keepdim=True)", "chosen_masks.sum(dim=-1, keepdim=True)"
            )
        },
        stage="rm",
    ),
]

_ALL = {"trains": "all"}
WEIGHTS = [
    _in_factory(
        "freeze-trains-the-first-layers",
        "setup.effective",
        "was frozen, planned trained",
        {
            "llamafactory/model/adapter.py": replace(
                "range(max(0, num_layers - finetuning_args.freeze_trainable_layers), num_layers)",
                "range(finetuning_args.freeze_trainable_layers)",
            )
        },
        "smoke",
        finetuning_type="freeze",
        freeze_trainable_layers=1,
    ),
    _fault(
        "head-untied",
        "setup.effective",
        "apart from the embedding",
        TRANSFORMERS,
        {
            _TRAINER: after(
                "Trainer.__init__",
                "self.model.lm_head.weight = torch.nn.Parameter(self.model.lm_head.weight.detach().clone())",
            )
        },
        _ALL | {"model": "tiny:gpt2"},
        "smoke",
    ),
    _fault(
        "norms-left-out-of-the-optimizer",
        "setup.effective",
        "norm",
        TRANSFORMERS,
        {_TRAINER: after("Trainer.create_optimizer", "result.param_groups.pop()")},
        _ALL,
        "smoke",
    ),
    _fault(
        "last-shard-not-in-the-index",
        "adapter.saved",
        "not saved under a key that loads",
        TRANSFORMERS,
        {
            _MODELS: around(
                "PreTrainedModel.save_pretrained",
                """
                import json, pathlib
                original(*args, **kwargs | {"max_shard_size": "100KB"})
                path = pathlib.Path(args[1], "model.safetensors.index.json")
                index = json.loads(path.read_text())
                last = max(index["weight_map"].values())
                index["weight_map"] = {key: name for key, name in index["weight_map"].items() if name != last}
                path.write_text(json.dumps(index))
                """,
            )
        },
        _ALL,
        "smoke",
    ),
    _fault(
        "saved-config-loses-a-setting",
        "adapter.reload",
        "Loading the saved model",
        TRANSFORMERS,
        {
            _MODELS: around(
                "PreTrainedModel.save_pretrained",
                """
                kept, self.config.hidden_act = self.config.hidden_act, "gelu"
                original(*args, **kwargs)
                self.config.hidden_act = kept
                """,
            )
        },
        _ALL,
        "full",
    ),
]

ZERO = [
    _under_zero(
        "empty-adapter-under-zero-3",
        "adapter.saved",
        "saved in another shape",
        TRANSFORMERS,
        {
            _TRAINER: replace(
                "self.deepspeed._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)",
                "self.model.state_dict()",
            )
        },
        3,
        "smoke",
    ),
    _under_zero(
        "zero-scales-for-accumulation-twice",
        "grad.replay",
        "the reported norm is",
        TRANSFORMERS,
        {_TRAINER: replace('kwargs["scale_wrt_gas"] = False', "pass")},
        2,
    ),
    _under_zero(
        "zero-does-not-clip",
        "setup.effective",
        "clipping limit",
        TRANSFORMERS,
        {
            "transformers/integrations/deepspeed.py": after(
                "HfTrainerDeepSpeedConfig.trainer_config_process", "self.config['gradient_clipping'] = 0.0"
            )
        },
        1,
        "smoke",
        max_grad_norm=0.1,
    ),
    _under_zero(
        "zero-resumes-without-its-optimizer",
        "resume.state",
        "optimizer",
        TRANSFORMERS,
        {
            "transformers/integrations/deepspeed.py": replace(
                "load_optimizer_states=True", "load_optimizer_states=False"
            )
        },
        2,
        "full",
    ),
]

FAULTS = [*PAIRS, *WEIGHTS, *ZERO]
