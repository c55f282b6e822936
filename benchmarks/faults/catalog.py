"""The faults. The gate knows none of their names or versions."""

import re
from pathlib import Path

from benchmarks.faults import (
    beyond_formulas,
    from_misses,
    in_excuses,
    in_gpu_methods,
    in_images,
    in_kt,
    in_methods,
    in_objectives,
    in_one_layer,
    in_pretraining,
    in_rows,
    in_settings,
    in_trainers,
)
from benchmarks.faults.fault import Fault, after, around
from benchmarks.stacks.cases import FSDP2, OFFLOAD, SERVER
from benchmarks.stacks.wheels import (
    ACCELERATE,
    LLAMAFACTORY,
    LLAMAFACTORY_STACK,
    PEFT,
    ROUNDING_NOISE,
    TORCH,
    TRANSFORMERS,
    append,
    delete,
    offload_trainer,
    replace,
    small_wheel,
)

TRAINER = "transformers/trainer.py"
COLLATOR = "transformers/data/data_collator.py"
LOSS = "transformers/loss/loss_utils.py"
LLAMA = "transformers/models/llama/modeling_llama.py"
LAYER = "peft/tuners/lora/layer.py"
PEFT_MODEL = "peft/peft_model.py"
MAPPING = "peft/mapping_func.py"
LOADER = "accelerate/data_loader.py"
OFFLOADED = "offload_trainer.py"
TWO = {"ranks": 2}


def _kernels(folder: Path, version: str = "1.0") -> Path:
    source = "def fused_add(a, b):\n    return a + b\n"
    return small_wheel(folder, "fast_kernels", {"fast_kernels/__init__.py": source}, version=version)


def _saving(expression: str):
    return after("get_peft_model_state_dict", f"result = {{{expression} for key, value in result.items()}}")


def _each_parameter(statement: str):
    return after("get_peft_model", f"for name, p in result.named_parameters():\n    {statement}")


PACKAGING = [
    Fault("edited-after-build", "wheel.valid", PEFT, {LAYER: append("# patched")}, keep_record=True),
    Fault(
        "depends-on-a-url",
        "wheel.publishable",
        lambda folder: small_wheel(
            folder,
            "bundle",
            {},
            metadata="Requires-Dist: peft\nRequires-Dist: x @ https://example.org/x.whl ; os_name == 'nt'\n",
        ),
    ),
    Fault(
        "impossible-requirement",
        "env.resolves",
        PEFT,
        {"METADATA": replace("Requires-Dist: psutil", "Requires-Dist: psutil>=9000")},
    ),
    Fault(
        "rewrites-its-own-file",
        "env.provenance",
        PEFT,
        {MAPPING: after("get_peft_model", "open(__file__, 'a').write('# tuned\\n')")},
        {"args": {"max_steps": 1}},
    ),
    Fault("missing-module", "env.imports", PEFT, {LAYER: delete}),
    Fault(
        "undeclared-dependency",
        "env.as-user",
        _kernels,
        {"fast_kernels/__init__.py": append("import yaml")},
        {"args": {"max_steps": 1}},
        environment={"requirements": [TORCH, PEFT], "as-user": True},
    ),
    Fault(
        "dependency-left-to-the-recipe",
        "env.imports",
        PEFT,
        {"METADATA": lambda text: re.sub(r"Requires-Dist: accelerate.*\n", "", text)},
        {"args": {"max_steps": 1}},
        says="it needs accelerate",
    ),
    Fault(
        "kernels-never-switched-on",
        "candidate.exercised",
        _kernels,
        case={"args": {"max_steps": 1}},
    ),
]

JOBS = [
    Fault(
        "hangs-after-training",
        "job.exit",
        PEFT,
        {
            MAPPING: after(
                "get_peft_model", "import threading\nthreading.Thread(target=threading.Event().wait).start()"
            )
        },
        {"stall": "30s"},
    ),
    Fault(
        "illegal-instruction",
        "job.exit",
        PEFT,
        {LAYER: around("Linear.forward", "import signal\nos.kill(os.getpid(), signal.SIGILL)")},
    ),
    Fault(
        "rank-exits-early-with-0",
        "ranks.complete",
        PEFT,
        {
            PEFT_MODEL: around(
                "PeftModelForCausalLM.forward", "return os._exit(0) if RANK else original(*args, **kwargs)"
            )
        },
        TWO,
    ),
    Fault(
        "ranks-train-alone",
        "ranks.complete",
        ACCELERATE,
        {"accelerate/state.py": around("PartialState._prepare_backend", "return None, DistributedType.NO")},
        TWO,
    ),
    Fault(
        "falls-back-to-the-cpu",
        "ranks.devices",
        PEFT,
        {MAPPING: append("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = ''")},
        {"device": "cuda", "args": {"max_steps": 1}},
        gpus="i",
    ),
    Fault("alpha-ignored", "setup.effective", PEFT, {LAYER: replace("lora_alpha / r", "1.0")}),
    Fault(
        "schedule-stands-still",
        "setup.effective",
        TRANSFORMERS,
        {"transformers/optimization.py": around("_get_linear_schedule_with_warmup_lr_lambda", "return 1.0")},
    ),
    Fault(
        "trains-in-evaluation-mode",
        "setup.effective",
        PEFT,
        {PEFT_MODEL: append("PeftModel.train = lambda self, mode=True: torch.nn.Module.train(self, False)")},
        {"lora": {"lora_dropout": 0.1}},
    ),
    Fault(
        "kt-silently-off",
        "setup.effective",
        LLAMAFACTORY,
        {"llamafactory/hparams/parser.py": replace("    if model_args.use_kt:\n", "    if False:\n")},
        {"recipe": "llamafactory", "args": {"use_kt": True, "max_steps": 1}},
        environment={"requirements": LLAMAFACTORY_STACK},
    ),
    Fault(
        "fp16-overflow-counted-as-a-step",
        "steps.completed",
        PEFT,
        {
            PEFT_MODEL: after(
                "PeftModel.forward",
                "self.calls = vars(self).get('calls', 0) + 1\n"
                "if self.calls == 3 and result.loss is not None:\n"
                "    result.loss.register_hook(lambda gradient: gradient * 1e9)",
            )
        },
        FSDP2 | {"args": {"fp16": True}},
    ),
    Fault(
        "every-third-update-dropped",
        "steps.completed",
        ACCELERATE,
        {
            "accelerate/optimizer.py": around(
                "AcceleratedOptimizer.step",
                "self.calls = getattr(self, 'calls', 0) + 1\n"
                "return original(*args, **kwargs) if self.calls % 3 else None",
            )
        },
    ),
    Fault(
        "nan-on-rank-1",
        "loss.finite",
        PEFT,
        {LAYER: after("Linear.forward", "result = result * float('nan') if RANK == 1 else result")},
        TWO,
    ),
    Fault(
        "nan-logged-as-zero",
        "loss.finite",
        TRANSFORMERS,
        {
            LOSS: after("fixed_cross_entropy", "result = result + float('nan')"),
            TRAINER: after("Trainer.training_step", "result = torch.nan_to_num(result)"),
        },
    ),
    Fault(
        "every-label-masked",
        "loss.finite",
        TRANSFORMERS,
        {
            COLLATOR: after("DataCollatorForSeq2Seq.__call__", "result['labels'][:] = -100"),
            LOSS: around("fixed_cross_entropy", "return original(args[0], args[1], 1)"),
        },
    ),
    Fault(
        "nan-in-backward",
        "grad.finite",
        TRANSFORMERS,
        {LLAMA: after("LlamaMLP.forward", "result = result + (result * 0).sqrt()")},
    ),
]

SAVING = [
    Fault(
        "saves-one-ranks-slice",
        "adapter.saved",
        PEFT,
        {PEFT_MODEL: _saving("key: value.chunk(2)[0].clone()")},
        FSDP2,
    ),
    Fault("saves-empty-tensors", "adapter.saved", PEFT, {PEFT_MODEL: _saving("key: value.new_empty(0)")}),
    Fault("keeps-compile-prefix", "adapter.saved", PEFT, {PEFT_MODEL: _saving("'_orig_mod.' + key: value")}),
    Fault(
        "saves-the-wrong-alpha",
        "adapter.reload",
        PEFT,
        {"peft/tuners/lora/config.py": after("LoraConfig.to_dict", "result['lora_alpha'] = self.r")},
    ),
    Fault(
        "merge-forgets-scaling",
        "adapter.merge",
        PEFT,
        {LAYER: after("Linear.get_delta_weight", "result = result / self.scaling[args[1]]")},
    ),
    Fault(
        "resume-forgets-the-optimizer",
        "resume.state",
        ACCELERATE,
        {"accelerate/optimizer.py": around("AcceleratedOptimizer.load_state_dict", "return None")},
    ),
    Fault(
        "resume-restarts-the-epoch",
        "resume.data",
        ACCELERATE,
        {LOADER: around("skip_first_batches", "return args[0]")},
    ),
    Fault(
        "resume-forgets-the-generator",
        "resume.continuity",
        TRANSFORMERS,
        {TRAINER: around("Trainer._load_rng_state", "return None")},
        {"lora": {"lora_dropout": 0.2}},
    ),
    Fault(
        "resume-forgets-the-generator-amid-noise",
        "resume.continuity",
        TRANSFORMERS,
        {TRAINER: lambda text: ROUNDING_NOISE(around("Trainer._load_rng_state", "return None")(text))},
        {"lora": {"lora_dropout": 0.05}, "args": {"bf16": True}},
        only_at="full",
    ),
]

GRADIENTS = [
    Fault(
        "two-tensors-get-gradients",
        "grad.coverage",
        PEFT,
        {MAPPING: _each_parameter("p.requires_grad_('lora_' in name and '1.mlp.down_proj' in name)")},
    ),
    Fault(
        "one-expert-gets-no-gradient",
        "grad.coverage",
        PEFT,
        {
            MAPPING: _each_parameter(
                "if 'experts' in name and 'lora_A' in name:\n"
                "        p.register_hook(lambda g: torch.cat([0 * g.chunk(4)[0], *g.chunk(4)[1:]]))"
            )
        },
        {"model": "tiny:qwen3-moe"},
    ),
    Fault(
        "b-stays-zero",
        "adapter.moved",
        TRANSFORMERS,
        {
            TRAINER: after(
                "Trainer.create_optimizer",
                "for group in result.param_groups:\n"
                "    group['params'] = [p for p in group['params'] if p.any()]",
            )
        },
    ),
    Fault(
        "optimizer-does-nothing",
        "adapter.moved",
        TRANSFORMERS,
        {TRAINER: append("torch.optim.AdamW.step = lambda self, closure=None: None")},
        only_at="smoke",
    ),
    Fault(
        "checkpoint-freezes-the-adapter",
        "adapter.moved",
        PEFT,
        {PEFT_MODEL: after("PeftModel.save_pretrained", "self.requires_grad_(False)")},
        {"args": {"gradient_checkpointing": True}},
    ),
    Fault(
        "moments-reset-every-step",
        "adapter.moved",
        ACCELERATE,
        {"accelerate/optimizer.py": after("AcceleratedOptimizer.step", "self.optimizer.state.clear()")},
    ),
    Fault(
        "decay-that-nobody-asked-for",
        "adapter.moved",
        TRANSFORMERS,
        {TRAINER: after("Trainer.create_optimizer", "result.param_groups[0]['weight_decay'] = 0.01")},
    ),
    Fault(
        "weight-decay-ignored",
        "adapter.moved",
        TRANSFORMERS,
        {TRAINER: around("Trainer.get_decay_parameter_names", "return []")},
        {"args": {"weight_decay": 0.1}},
    ),
    Fault(
        "mean-of-means",
        "loss.replay",
        TRANSFORMERS,
        {TRAINER: around("Trainer._get_num_items_in_batch", "return None")},
    ),
    Fault(
        "fused-loss-wrong-gradient",
        "grad.replay",
        TRANSFORMERS,
        {
            LOSS: around(
                "fixed_cross_entropy",
                "logits = args[0].clone()\n"
                "logits.register_hook(lambda gradient: gradient.clamp(max=0))\n"
                "return original(logits, *args[1:], **kwargs)",
            )
        },
    ),
    Fault(
        "clips-each-tensor-alone",
        "grad.replay",
        ACCELERATE,
        {
            "accelerate/accelerator.py": around(
                "Accelerator.clip_grad_norm_",
                "return torch.stack([original(self, [p], "
                "args[2]) for p in args[1] if p.grad is not None]).norm()",
            )
        },
        {"args": {"max_grad_norm": 0.5}},
    ),
    Fault(
        "norm-kernel-wrong-backward",
        "grad.slope",
        TRANSFORMERS,
        {
            LLAMA: replace(
                "hidden_states.pow(2).mean(-1, keepdim=True)", "hidden_states.detach().pow(2).mean(-1, True)"
            )
        },
    ),
    Fault(
        "recomputes-with-new-dropout",
        "grad.slope",
        TRANSFORMERS,
        {
            "transformers/modeling_utils.py": append(
                "import functools\ncheckpoint = functools.partial(checkpoint, preserve_rng_state=False)"
            )
        },
        {"lora": {"lora_dropout": 0.1}, "args": {"gradient_checkpointing": True}},
    ),
    Fault(
        "doubled-backward-in-bf16",
        "grad.slope",
        TRANSFORMERS,
        {LLAMA: after("LlamaMLP.forward", "result = 2 * result - result.detach()")},
        {"args": {"bf16": True}},
    ),
    Fault(
        "gradients-never-averaged",
        "ranks.in-sync",
        ACCELERATE,
        {
            "accelerate/accelerator.py": after(
                "Accelerator.prepare_model", "result.require_backward_grad_sync = False"
            )
        },
        TWO,
    ),
    Fault(
        "climbs-the-gradient",
        "loss.falls",
        TRANSFORMERS,
        {
            TRAINER: after(
                "Trainer.create_optimizer", "for group in result.param_groups:\n    group['maximize'] = True"
            )
        },
        {"holdout": True, "overfit": True},
    ),
]

MODELS = [
    Fault(
        "one-weight-not-loaded",
        "base.loaded",
        PEFT,
        {MAPPING: _each_parameter("if '1.post_attention_layernorm' in name:\n        p.data.fill_(1)")},
    ),
    Fault("backbone-trains-along", "base.frozen", PEFT, {MAPPING: _each_parameter("p.requires_grad_(True)")}),
    Fault(
        "attends-to-the-future",
        "model.causal",
        TRANSFORMERS,
        {LLAMA: replace("self.is_causal = True", "self.is_causal = False")},
    ),
    Fault(
        "collator-mask-sees-the-future",
        "model.causal",
        TRANSFORMERS,
        {
            COLLATOR: after(
                "DataCollatorForSeq2Seq.__call__",
                "mask = result['attention_mask'].bool()\n"
                "result['attention_mask'] = mask[:, None, None].repeat(1, 1, mask.shape[1], 1)",
            )
        },
    ),
    Fault(
        "dropout-that-nobody-asked-for",
        "model.reference",
        PEFT,
        {LAYER: after("Linear.forward", "result = torch.dropout(result, 0.05, self.training)")},
    ),
    Fault(
        "patches-the-rotary-base",
        "model.reference",
        ACCELERATE,
        {
            "accelerate/accelerator.py": after(
                "Accelerator.prepare_model",
                "for name, buffer in result.named_buffers():\n"
                "    buffer.mul_(0.9 if 'inv_freq' in name else 1)",
            )
        },
    ),
]

DATA = [
    Fault(
        "packing-drops-the-prompt-mask",
        "data.labels",
        LLAMAFACTORY,
        {
            "llamafactory/data/processor/supervised.py": replace(
                "packed_labels += batch_labels[index]", "packed_labels += batch_input_ids[index]"
            )
        },
        {"recipe": "llamafactory", "args": {"packing": True, "cutoff_len": 256}},
        environment={"requirements": LLAMAFACTORY_STACK},
    ),
    Fault(
        "labels-shifted-twice",
        "data.labels",
        TRANSFORMERS,
        {
            COLLATOR: after(
                "DataCollatorForSeq2Seq.__call__", "result['labels'] = result['labels'].roll(-1, 1)"
            )
        },
    ),
    Fault(
        "prompt-mask-one-short",
        "data.labels",
        TRANSFORMERS,
        {
            COLLATOR: after(
                "DataCollatorForSeq2Seq.__call__",
                "result['labels'] = result['input_ids'].where(result['labels'].roll(-1, 1) >= 0, "
                "result['labels'])",
            )
        },
    ),
    Fault(
        "mask-hides-the-first-tokens",
        "data.labels",
        TRANSFORMERS,
        {COLLATOR: after("DataCollatorForSeq2Seq.__call__", "result['attention_mask'][:, :3] = 0")},
    ),
    Fault(
        "attends-to-left-padding",
        "data.labels",
        TRANSFORMERS,
        {
            COLLATOR: after(
                "DataCollatorForSeq2Seq.__call__",
                "padding = (result['attention_mask'] == 0).sum(1).tolist()\n"
                "for key in list(result):\n"
                "    result[key] = torch.stack([row.roll(n) for row, n in zip(result[key], padding)])\n"
                "result['attention_mask'][:] = 1",
            )
        },
    ),
    Fault(
        "every-position-is-zero",
        "data.labels",
        TRANSFORMERS,
        {COLLATOR: after("DataCollatorForSeq2Seq.__call__", "result['position_ids'] = 0 * result['labels']")},
    ),
    Fault(
        "data-not-sharded",
        "data.sharding",
        ACCELERATE,
        {LOADER: around("prepare_data_loader", "return original(*args, **kwargs | {'process_index': 0})")},
        TWO,
    ),
    Fault(
        "data-sharded-twice",
        "data.coverage",
        TRANSFORMERS,
        {
            TRAINER: around(
                "Trainer._get_train_sampler", "return torch.utils.data.DistributedSampler(self.train_dataset)"
            )
        },
        TWO,
    ),
    Fault(
        "same-order-every-epoch",
        "data.coverage",
        ACCELERATE,
        {LOADER: around("SeedableRandomSampler.set_epoch", "return None")},
    ),
]

OUTSIDE_THE_TREE = [
    Fault(
        "second-file-holds-zeros",
        "adapter.saved",
        offload_trainer,
        {OFFLOADED: replace("key: tensor.data for", "key: tensor.data * ('lora_a' in key) for")},
        OFFLOAD,
    ),
    Fault(
        "offloaded-gradient-not-averaged",
        "grad.slope",
        offload_trainer,
        {OFFLOADED: replace("grad / dist.get_world_size()", "grad")},
        OFFLOAD,
    ),
    Fault(
        "offloaded-expert-skipped",
        "grad.coverage",
        offload_trainer,
        {OFFLOADED: replace("            share = (", "            grad[1] = 0\n            share = (")},
        OFFLOAD,
    ),
]


SLEEP = around(
    "PeftModelForCausalLM.forward", "import time; time.sleep(0.15)\nreturn original(*args, **kwargs)"
)
LEAK = around(
    "PeftModelForCausalLM.forward",
    """
    output = original(*args, **kwargs)
    self.__dict__.setdefault("kept", []).append(output.logits.detach().repeat(4, 1, 1))
    return output
    """,
)

BUDGETS = [
    Fault(
        "slower-than-its-budget",
        "perf.throughput",
        PEFT,
        {PEFT_MODEL: SLEEP},
        {"budgets": {"min-tokens-per-second": 4000}},
    ),
    Fault("slower-than-the-last-release", "baseline.drift", PEFT, {PEFT_MODEL: SLEEP}, {"baseline": True}),
    Fault(
        "keeps-every-batchs-logits", "perf.memory", PEFT, {PEFT_MODEL: LEAK}, {"perf": True, "baseline": True}
    ),
    Fault(
        "adapter-starts-larger",
        "same.release",
        PEFT,
        {
            LAYER: replace(
                "self.lora_A[adapter_name].weight, a=math.sqrt(5)", "self.lora_A[adapter_name].weight, a=0"
            )
        },
        {"same-as": "last-release"},
    ),
    Fault(
        "server-answers-in-token-pieces",
        "serve.answer",
        LLAMAFACTORY,
        {
            "llamafactory/chat/hf_engine.py": replace(
                "response_text=response[i],", "response_text=''.join(tokenizer.tokenize(response[i])),"
            )
        },
        SERVER,
        environment={"requirements": LLAMAFACTORY_STACK},
    ),
]


def _release(name: str, check: str, version: str, beside: str, **case) -> Fault:
    accelerate, peft = beside.split()
    requirements = [TORCH, f"accelerate=={accelerate}", f"peft=={peft}"]
    return Fault(
        name, check, f"transformers=={version}", case=case, environment={"requirements": requirements}
    )


RELEASED = [
    _release("transformers-4.45.2", "grad.replay", "4.45.2", "1.1.1 0.14.0"),
    _release("transformers-4.47.0", "grad.replay", "4.47.0", "1.1.1 0.14.0"),
    _release("transformers-4.46.3", "grad.replay", "4.46.3", "1.1.1 0.14.0", model="tiny:gpt2"),
    _release("transformers-4.56.2", "resume.data", "4.56.2", "1.12.0 0.17.1"),
    _release("transformers-4.57.6", "resume.data", "4.57.6", "1.12.0 0.17.1"),
    _release("transformers-5.5.0", "grad.replay", "5.5.0", "1.14.0 0.19.1"),
    _release("transformers-5.9.0", "grad.replay", "5.9.0", "1.14.0 0.19.1", data="builtin:unmasked"),
    Fault(
        "ktransformers-0.7.2",
        "env.imports",
        "ktransformers[sft]==0.7.2",
        case={"recipe": "llamafactory"},
        environment={},
    ),
]

CONTROLLED = [
    *from_misses.FAULTS,
    *in_settings.FAULTS,
    *in_rows.FAULTS,
    *in_methods.FAULTS,
    *in_excuses.FAULTS,
    *in_trainers.FAULTS,
    *beyond_formulas.FAULTS,
    *in_objectives.FAULTS,
    *in_images.FAULTS,
    *in_pretraining.FAULTS,
    *in_gpu_methods.FAULTS,
]
"""Each is run beside a healthy control with its own settings."""

FAULTS = {
    fault.name: fault
    for group in (
        PACKAGING,
        JOBS,
        SAVING,
        GRADIENTS,
        MODELS,
        DATA,
        OUTSIDE_THE_TREE,
        BUDGETS,
        RELEASED,
        in_one_layer.FAULTS,
        in_kt.FAULTS,
        CONTROLLED,
    )
    for fault in group
}
