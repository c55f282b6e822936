"""Faults that would pass if the wheel could excuse itself, or if a default case left a setting idle."""

from benchmarks.faults.fault import Fault, after, around
from benchmarks.stacks import rows
from benchmarks.stacks.cases import with_trainer, with_trl
from benchmarks.stacks.wheels import ACCELERATE, PEFT, TORCH, TRANSFORMERS, TRL, ZERO_STACK, replace

_LORA = "peft/tuners/lora/layer.py"
_GRPO = {"num_generations": 2, "max_completion_length": 8, "max_steps": 4}
_USUAL_OFFERS = {"offers": ["model", "data", "peft"]}
_AUTO = dict.fromkeys(
    ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)
_ZERO_3 = _AUTO | {
    "zero_optimization": {
        "stage": 3,
        "stage3_gather_16bit_weights_on_model_save": True,
        "reduce_bucket_size": 100_000,
    }
}


def _fault(name, check, says, wheel, edits, case, depth="standard", **more):
    return Fault(name, check, wheel, edits, case, only_at=depth, says=says, **more)


def _in_model(family, old, new):
    return {f"transformers/models/{family}/modeling_{family}.py": replace(old, new)}


FAULTS = [
    _fault(
        "olmo2-skips-its-mlp",
        "adapter.moved",
        "mlp.gate_proj",
        TRANSFORMERS,
        _in_model("olmo2", "hidden_states = self.mlp(hidden_states)", "pass"),
        {"model": "tiny:olmo2"},
        "smoke",
    ),
    _fault(
        "mixtral-skips-its-experts",
        "grad.coverage",
        "experts",
        TRANSFORMERS,
        _in_model("mixtral", "self.experts(hidden_states, top_k_index, top_k_weights)", "hidden_states"),
        {
            "model": "tiny:mixtral",
            "lora": {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
        },
    ),
    _fault(
        "advantages-negated",
        "loss.judged",
        "Nothing judged the loss",
        TRL,
        {
            "trl/trainer/grpo_trainer.py": replace(
                "advantages = rewards - mean_grouped_rewards", "advantages = mean_grouped_rewards - rewards"
            )
        },
        with_trl("grpo", objective="custom", args=_GRPO) | {"same-as": "none"},
        status="not-run",
        control={"waive": {"loss.judged": "There is no formula for this objective"}},
    ),
    _fault(
        "b-starts-random",
        "setup.effective",
        "the adapter's start",
        PEFT,
        {
            _LORA: replace(
                "nn.init.zeros_(self.lora_B[adapter_name].weight)",
                "nn.init.normal_(self.lora_B[adapter_name].weight, std=0.02)",
            )
        },
        with_trainer(),
    ),
    _fault(
        "olora-by-default",
        "setup.effective",
        "init_lora_weights is olora",
        PEFT,
        {
            "peft/tuners/lora/config.py": after(
                "LoraConfig.__post_init__",
                "if self.init_lora_weights is True:\n    self.init_lora_weights = 'olora'",
            )
        },
        with_trainer(),
        "smoke",
    ),
    _fault(
        "prompt-tuning-resets-a-norm",
        "base.loaded",
        "post_attention_layernorm",
        PEFT,
        {
            "peft/mapping_func.py": after(
                "get_peft_model",
                "result.base_model.model.layers[1].post_attention_layernorm.weight.data.fill_(1)",
            )
        },
        {"lora": {"peft_type": "PROMPT_TUNING"}, "args": {"learning_rate": 1e-2}},
    ),
    _fault(
        "answers-of-equal-length-are-altered",
        "data.labels",
        "Text is lost or altered",
        TRANSFORMERS,
        {
            "transformers/tokenization_utils_base.py": around(
                "PreTrainedTokenizerBase.apply_chat_template",
                """
                *prompt, answer = args[1]
                turns = [*prompt, answer | {"content": answer["content"].replace("north", "south")}]
                return original(self, turns, *args[2:], **kwargs)
                """,
            )
        },
        with_trainer(data=rows.EQUALLY_LONG),
    ),
    _fault(
        "clipping-is-skipped",
        "setup.effective",
        "norm after clipping",
        ACCELERATE,
        {
            "accelerate/accelerator.py": around(
                "Accelerator.clip_grad_norm_", "return original(self, args[1], float('inf'))"
            )
        },
        {},
        "smoke",
    ),
    _fault(
        "gradients-summed-over-ranks",
        "grad.replay",
        "norm",
        ACCELERATE,
        {
            "accelerate/accelerator.py": around(
                "Accelerator.prepare_model",
                """
                def add_up(_state, bucket):
                    work = torch.distributed.all_reduce(bucket.buffer(), async_op=True)
                    return work.get_future().then(lambda done: done.value()[0])

                result = original(*args, **kwargs)
                if isinstance(result, torch.nn.parallel.DistributedDataParallel):
                    result.register_comm_hook(None, add_up)
                return result
                """,
            )
        },
        {"ranks": 2, "args": {"max_grad_norm": 0.01}},
    ),
    _fault(
        "default-zero-3-saves-an-empty-adapter",
        "adapter.saved",
        "saved in another shape",
        TRANSFORMERS,
        {
            "transformers/trainer.py": replace(
                "self.deepspeed._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)",
                "self.model.state_dict()",
            )
        },
        {"ranks": 2, "args": {"deepspeed": _ZERO_3}},
        "smoke",
        environment={"requirements": [pin for pin in ZERO_STACK if pin != TRANSFORMERS]},
    ),
    _fault(
        "default-script-resumes-without-its-optimizer",
        "resume.state",
        "optimizer",
        ACCELERATE,
        {"accelerate/optimizer.py": around("AcceleratedOptimizer.load_state_dict", "return None")},
        with_trainer(**_USUAL_OFFERS),
        "full",
    ),
    _fault(
        "trl-0.23.1-reply-header",
        "data.labels",
        "The end of the prompt is supervised",
        "trl==0.23.1",
        {},
        with_trl(
            "completion",
            offers=["model", "data", "peft", "shuffle", "chat", "template"],
            supervise="last-answer",
            model="tiny:qwen2",
        ),
        mended_in="trl==0.24.0",
        environment={"requirements": [TORCH, "transformers==4.57.6", "accelerate==1.12.0", "peft==0.18.1"]},
    ),
    _fault(
        "peft-0.17.1-trainable-tokens",
        "model.layers",
        "In the embedding",
        "peft==0.17.1",
        {},
        {
            "model": "tiny:gemma3_text",
            "lora": {"target_modules": ["q_proj", "v_proj"], "trainable_token_indices": [32, 97, 101, 116]},
        },
        "smoke",
        mended_in="peft==0.18.0",
        environment={"requirements": [TORCH, "transformers==4.57.6", "accelerate==1.15.0"]},
    ),
]
