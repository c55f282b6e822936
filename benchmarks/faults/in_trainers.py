"""Faults in other loops than transformers' Trainer, and in other models than its causal ones."""

from benchmarks.faults.fault import Fault, after, around
from benchmarks.healthy.trainers import SEQUENCES, TOKENS
from benchmarks.stacks import wheels
from benchmarks.stacks.cases import with_head, with_lightning, with_litgpt, with_small_gpt
from benchmarks.stacks.wheels import LIGHTNING, LITGPT, LITGPT_STACK, PEFT, TRANSFORMERS, replace

_COLLATORS = "transformers/data/data_collator.py"


def _fault(name, check, says, wheel, edits, case, depth="standard", **more):
    return Fault(name, check, wheel, edits, case, only_at=depth, says=says, **more)


def _in_litgpt(name, check, says, file, old, new):
    edits = {f"litgpt/{file}": replace(old, new)}
    return _fault(name, check, says, LITGPT, edits, with_litgpt(), environment={"requirements": LITGPT_STACK})


def _in_small_gpt(name, check, says, old, new, *words):
    return _fault(
        name, check, says, wheels.small_gpt, {"small_gpt.py": replace(old, new)}, with_small_gpt(*words)
    )


_LIGHTNING = [
    _fault(
        "lightning-forgets-to-average",
        "loss.replay",
        "the loss that was trained on",
        LIGHTNING,
        {
            "lightning/pytorch/loops/optimization/automatic.py": replace(
                "closure_loss / normalize", "closure_loss"
            )
        },
        with_lightning("trainer"),
    ),
    _fault(
        "lightning-keeps-old-gradients",
        "grad.replay",
        "the gradient is not that of the objective",
        LIGHTNING,
        {"lightning/pytorch/core/module.py": around("LightningModule.optimizer_zero_grad", "return None")},
        with_lightning("trainer"),
    ),
    _fault(
        "fabric-never-synchronises",
        "ranks.in-sync",
        "different adapters",
        LIGHTNING,
        {
            "lightning/fabric/strategies/ddp.py": around(
                "DDPStrategy.setup_module",
                """
                wrapped = original(*args, **kwargs)
                wrapped.require_backward_grad_sync = False
                return wrapped
                """,
            )
        },
        with_lightning("fabric", ranks=2),
    ),
    _fault(
        "fabric-drops-each-second-update",
        "adapter.moved",
        "changed nothing",
        LIGHTNING,
        {
            "lightning/fabric/wrappers.py": around(
                "_FabricOptimizer.step",
                """
                tensors = [one for group in self.optimizer.param_groups for one in group["params"]]
                before = [one.detach().clone() for one in tensors]
                result = original(*args, **kwargs)
                planted.calls = getattr(planted, "calls", 0) + 1
                if planted.calls % 2 == 0:
                    for one, value in zip(tensors, before):
                        one.data.copy_(value)
                return result
                """,
            )
        },
        with_lightning("fabric"),
    ),
]

_LITGPT = [
    _in_litgpt(
        "litgpt-averages-over-padding",
        "loss.replay",
        "the loss that was trained on",
        "utils.py",
        "non_masked_elems = (targets != ignore_index).sum()",
        "non_masked_elems = torch.tensor(targets.numel())",
    ),
    _in_litgpt(
        "litgpt-saves-in-fp16",
        "adapter.saved",
        "lora_A",
        "finetune/lora.py",
        "= param.cpu()",
        "= param.cpu().half().float()",
    ),
    _in_litgpt(
        "litgpt-merges-without-scaling",
        "adapter.saved",
        "as merged",
        "lora.py",
        "return (self.lora_B @ self.lora_A) * self.scaling",
        "return self.lora_B @ self.lora_A",
    ),
    _in_litgpt(
        "litgpt-adapts-key-for-value",
        "model.layers",
        "the output differs",
        "lora.py",
        "range(q_embd_size + kv_embd_size, self.linear.out_features)",
        "range(q_embd_size, q_embd_size + kv_embd_size)",
    ),
    _in_litgpt(
        "litgpt-converts-value-as-key",
        "base.loaded",
        "attn.qkv",
        "scripts/convert_hf_checkpoint.py",
        "torch.cat((q, k, v))",
        "torch.cat((q, v, k))",
    ),
]

_ANY_MODULE = [
    _in_small_gpt(
        "last-chunk-left-out",
        "loss.replay",
        "trained on",
        "sum(sums) /",
        "sum(sums[:-1]) /",
        "hidden",
        "torch",
    ),
    _in_small_gpt(
        "module-sees-the-future",
        "model.causal",
        "see the answer",
        "is_causal=True",
        "is_causal=False",
        "loss",
        "torch",
    ),
    _in_small_gpt(
        "closure-keeps-old-gradients",
        "grad.replay",
        "the gradient is not that of the objective",
        "        optimizer.zero_grad()\n",
        "",
        "logits",
        "safetensors",
    ),
    _in_small_gpt(
        "closure-keeps-the-last-gradient",
        "grad.replay",
        "the gradient is not that of the objective",
        "            loss.backward()\n",
        "            optimizer.zero_grad()\n            loss.backward()\n",
        "logits",
        "torch",
    ),
    _in_small_gpt(
        "checkpoint-swaps-two-layers",
        "adapter.saved",
        "other values",
        "{name: tensor.detach() for",
        "{name.translate({48: 49, 49: 48}): tensor.detach() for",
        "logits",
        "distributed",
    ),
]

_HEADS = [
    _fault(
        "t5-decoder-is-not-shifted",
        "data.labels",
        "Labels are not the tokens",
        TRANSFORMERS,
        {
            "transformers/models/t5/modeling_t5.py": replace(
                "shifted_input_ids[..., 1:] = input_ids[..., :-1].clone()",
                "shifted_input_ids[..., 1:] = input_ids[..., 1:].clone()",
            )
        },
        {"model": "tiny:t5"},
    ),
    _fault(
        "t5-smooths-its-labels",
        "loss.replay",
        "the loss that was",
        TRANSFORMERS,
        {
            "transformers/models/t5/modeling_t5.py": replace(
                "CrossEntropyLoss(ignore_index=-100)",
                "CrossEntropyLoss(ignore_index=-100, label_smoothing=0.1)",
            )
        },
        with_head("seq2seq", "tiny:t5"),
    ),
    _fault(
        "adapter-too-strong-in-t5",
        "model.layers",
        "the output",
        PEFT,
        {
            "peft/tuners/lora/layer.py": replace(
                "lora_B(lora_A(dropout(x))) * scaling", "lora_B(lora_A(dropout(x))) * 1.2 * scaling"
            )
        },
        {"model": "tiny:t5"},
        "smoke",
    ),
    _fault(
        "classes-of-other-rows",
        "data.labels",
        "other classes",
        TRANSFORMERS,
        {
            _COLLATORS: after(
                "DataCollatorWithPadding.__call__", "result['labels'] = result['labels'].flip(0)"
            )
        },
        {"model": "tiny:bert"} | SEQUENCES,
    ),
    _fault(
        "classifier-is-not-saved",
        "adapter.saved",
        "classifier",
        PEFT,
        {
            "peft/utils/save_and_load.py": after(
                "get_peft_model_state_dict",
                "result = {key: value for key, value in result.items() if 'classifier' not in key}",
            )
        },
        with_head("sequences", "tiny:bert"),
        "smoke",
    ),
    _fault(
        "tags-one-token-late",
        "data.labels",
        "other classes",
        TRANSFORMERS,
        {
            _COLLATORS: after(
                "DataCollatorForTokenClassification.torch_call",
                "result['labels'] = result['labels'].roll(1, 1)",
            )
        },
        {"model": "tiny:bert"} | TOKENS,
    ),
    _fault(
        "tagger-sums-its-loss",
        "loss.replay",
        "the loss that was",
        TRANSFORMERS,
        {
            "transformers/models/bert/modeling_bert.py": replace(
                "CrossEntropyLoss()", "CrossEntropyLoss(reduction='sum')"
            )
        },
        with_head("tokens", "tiny:bert"),
    ),
]

FAULTS = [*_LIGHTNING, *_LITGPT, *_ANY_MODULE, *_HEADS]
