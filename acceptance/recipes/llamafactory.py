"""LLaMA-Factory, and KTransformers through it."""

import math
import re
from dataclasses import replace

from acceptance.contracts.config import Case, Objective, Training
from acceptance.contracts.expected import UNSTATED, Adapter, Expected, Optimizer, Unknown, unless
from acceptance.contracts.plan import Settings
from acceptance.errors import UsageError
from acceptance.probe.preference import OBJECTIVES
from acceptance.recipes._hugging_face import CUSTOM, OnTrainer, asked_dtype
from acceptance.recipes._images import factory_templates, tiny_family, trained_parts
from acceptance.recipes._methods import OF_PREFERENCE, names_in, objective_of, on_pairs, preference_of
from acceptance.recipes._objectives import on_labelled_answers
from acceptance.recipes._peft import STARTED, adapter_of
from acceptance.recipes._recipe import Arguments, Stated, Vocabulary

_CUSTOM_LOSS = ("use_asft_loss", "use_dft_loss", "use_eaft_loss")
_OTHER_OPTIMIZERS = ("use_adam_mini", "use_badam", "use_muon", "use_galore", "use_apollo")
_MERGED = "Earlier adapters are merged into the model, so it differs from its files."
_OF_ADAPTER = (
    "lora_rank",
    "lora_alpha",
    "lora_dropout",
    "lora_target",
    "additional_target",
    "use_dora",
    "use_rslora",
)
_STAGES = {
    "dpo": {"stage": "dpo"},
    "orpo": {"stage": "dpo", "pref_loss": "orpo"},
    "simpo": {"stage": "dpo", "pref_loss": "simpo"},
    "reward": {"stage": "rm"},
    "kto": {"stage": "kto"},
}
_CUTOFF, _EMBEDDING_RATE = 2048, 1e-6
_ROWS_PACKED_AT_ONCE = 1000
_LEAST_PIXELS, _MOST_PIXELS = 32 * 32, 768 * 768


def _adapter(stated: Stated) -> Adapter | Unknown:
    rank, targets = int(stated.number("lora_rank")), names_in(stated.args.get("lora_target"))
    config = {key: stated.args.get(key) or False for key in ("use_dora", "use_rslora")} | {
        "r": rank,
        "lora_alpha": stated.number("lora_alpha") or 2 * rank,
        "lora_dropout": stated.number("lora_dropout"),
        "target_modules": "all-linear" if targets == ["all"] else targets,
        "modules_to_save": names_in(stated.args.get("additional_target")),
        "init_lora_weights": "pissa" if stated.any_of("pissa_init") else True,
        "ensure_weight_tying": stated.any_of("resize_vocab"),
    }
    return stated.without(
        "adapter_name_or_path use_llama_pro", "decides where the adapter is"
    ) and adapter_of(config)


def _optimizer(stated: Stated, known: Optimizer) -> Optimizer:
    if stated.any_of(*_OTHER_OPTIMIZERS):
        return Optimizer(rate=known.rate, schedule=known.schedule)
    if (schedule := known.schedule) and schedule.shape == "warmup_stable_decay":
        known = replace(known, schedule=replace(schedule, options={"stable_share": 1 / 3} | schedule.options))
    if not (ratio := stated.number("loraplus_lr_ratio")):
        return known
    embedding = stated.args.get("loraplus_lr_embedding", _EMBEDDING_RATE)
    # LoRA+ is for the B matrices, and here for all vectors too.
    raised = ("lora_B", "lora_magnitude_vector", "bias", "*norm", "ln_*")
    rates = {"lora_embedding_B": embedding} | dict.fromkeys(raised, ratio * stated.number("learning_rate"))
    return replace(known, rates=rates, optional_rates=True, usual_groups=False)


def _remainders(stated: Stated) -> int:
    """Each worker packs its share of the rows in batches, and drops what is left of each."""
    workers = max(int(stated.number("preprocessing_num_workers")), 1)
    at_once = stated.number("preprocessing_batch_size") or _ROWS_PACKED_AT_ONCE
    return workers * math.ceil(stated.rows / workers / at_once)


def _with_images(stated: Stated, known: Expected) -> Expected:
    """With a processor, it tells the Trainer to average each micro-batch by itself."""
    if stated.model and stated.model.has_processor and known.objective == "token-mean":
        known = replace(known, objective=stated.settings.objective or "batch-mean")
    if not stated.settings.has_images:
        return known
    parts = trained_parts(stated.args, by_default=False)
    if not known.weights and parts["projector"]:
        del parts["projector"]  # Its "all" leaves the projector out, and a name may take it in.
    least, most = (int(stated.number(f"image_{end}_pixels")) for end in ("min", "max"))
    return replace(known, image_parts=parts, image_pixels=(least or _LEAST_PIXELS, most or _MOST_PIXELS))


def _with_data(stated: Stated, known: Expected) -> Expected:
    stage, usual = stated.args.get("stage", "sft"), stated.args.get("template", "default") == "default"
    pairs = objective_of(stated.args)
    given = stated.has_own_dataset or stated.without("dataset tokenized_path", "replaces the case's data")
    if pairs == "kto" and not given:
        pairs = None  # Its labels are in rows that the probe does not read.
    other, reads_text = stage not in ("sft", "pt") and not pairs, stage == "pt" and stated.text
    supervision = known.supervision and replace(
        known.supervision,
        own_template=not usual,
        own_lead_in=not usual,
        splits=reads_text and stated.args.get("packing") is not False,
        remainders=_remainders(stated),
        overwrites_starts=True,
        end_text="<|end_of_text|>" if stated.args.get("template") == "llama3" else "",
        isolates=stated.any_of("neat_packing"),
        template="exported" if usual else "maybe-exported",
        template_name=str(stated.args.get("template", "default")),
    )
    custom = not stated.settings.objective and (other or stated.any_of(*_CUSTOM_LOSS))
    expected = replace(
        known,
        task=Unknown(f"Stage {stage} does not train on cross-entropy.") if other else known.task,
        objective=CUSTOM if custom else known.objective,
        auxiliary_loss_weight=stated.number("moe_aux_loss_coef") or UNSTATED,
        supervision=unless(
            stage != "sft" and not (reads_text or pairs),
            f"Stage {stage} does not train on prompts and answers.",
        )
        and given
        and supervision,
        every_row=stated.without("streaming", "changes which rows make an epoch"),
        limit=int(stated.number("cutoff_len")) or _CUTOFF,
        rows_used=0 if stated.has_own_dataset else int(stated.number("max_samples")),
        held_out=stated.number("val_size"),
        evaluates_holdout=known.evaluates_holdout
        and not (reads_text or stated.any_of("val_size", "dataset_dir", "eval_dataset", "max_samples")),
        shuffles=known.shuffles and not stated.any_of("disable_shuffling"),
        full_windows=known.full_windows
        and not (reads_text and stated.args.get("packing") is not False)
        and not stated.any_of("neat_packing", "dataset", "max_samples", "val_size"),
    )
    if not pairs or stated.settings.objective == "custom":
        return expected
    if pairs == "kto":
        return on_labelled_answers(expected, stated)
    return on_pairs(expected, pairs, preference_of(stated, pairs))


class LlamaFactory(OnTrainer):
    needs = ("llamafactory",)
    entry_modules = ("llamafactory.train.tuner",)
    counts = (*OnTrainer.counts, "lora_rank")
    flags = (*OnTrainer.flags, "pure_bf16")

    def validate(self, name: str, case: Case) -> None:
        super().validate(name, case)
        args, place = self.arguments(case), f"cases.{name}"
        if args["stage"] == "ppo" and not args.get("dataset"):
            raise UsageError(
                f"{place}.args: there are no rows for stage {args['stage']}, and its loss is not recomputed.",
                "Name LLaMA-Factory's own 'dataset' and 'dataset_dir', to judge what holds for any loss.",
            )
        if case.objective not in (None, "custom") and objective_of(args) != (
            case.objective if case.objective in _STAGES else None
        ):
            raise UsageError(
                f"{place}: 'objective' contradicts args.stage or pref_loss.", "Remove 'objective'."
            )
        if case.head not in (None, "causal"):
            raise UsageError(f"{place}.head: LLaMA-Factory trains causal models.", "Remove the key.")
        pins = ["".join(line.split()) for line in case.environment.requirements]
        if re.match(r"qwen.*_vl", tiny_family(case.model) or "") and any(
            re.match(r"torch==2\.9\b", pin) for pin in pins
        ):
            raise UsageError(
                f"{place}: LLaMA-Factory refuses {case.model} on torch 2.9.", "Pin another torch."
            )
        if isinstance(case.trains, list):
            raise UsageError(
                f"{place}.trains: LLaMA-Factory takes no patterns.", "Use 'finetuning_type: freeze'."
            )

    def why_untrainable(self, stated: Stated) -> tuple[str, str] | None:
        if stated.model and stated.model.shape:
            return f"it is an {stated.model.shape} model", "Name a causal model."
        return None

    def vocabularies(self, case: Training) -> list[Vocabulary]:
        if "ALLOW_EXTRA_ARGS" in (*case.environment.env, *case.environment.pass_env):
            return []
        kinds = ("Model", "Data", "Training", "Finetuning", "Generating")
        classes = tuple(f"llamafactory.hparams:{kind}Arguments" for kind in kinds)
        sources = ("llamafactory/hparams/*.py", "transformers/training_args*.py")
        return [Vocabulary("args", tuple(case.args), classes, sources)]

    def takes_pairs(self, case: Training) -> bool | None:
        return objective_of(self.arguments(case)) in OBJECTIVES

    def objective(self, case: Training) -> Objective | None:
        args = self.arguments(case)
        return case.objective if args.get("dataset") else objective_of(args) or case.objective

    def defaults(self, case: Training) -> Arguments:
        # Its "all" does not find GPT-2's Conv1D layers.
        targets = "c_attn,c_proj,c_fc" if case.model.startswith("tiny:gpt2") else "all"
        lora = {"lora_target": targets, "lora_rank": 8, "lora_alpha": 24, "lora_dropout": 0.0}
        own = {"stage": "sft", "do_train": True, "finetuning_type": "lora", "template": "default"}
        if factory_templates(case):
            own["template"] = factory_templates(case)[0]
        supervise = case.supervise or ("all" if case.data == "builtin:unmasked" else "")
        masks = {"all": {"train_on_prompt": True}, "last-answer": {"mask_history": True}}.get(supervise, {})
        own |= _STAGES.get(case.objective or "", {}) | (
            {"finetuning_type": "full"} if case.trains == "all" else {}
        )
        is_lora = (own | case.args)["finetuning_type"] == "lora"
        return super().defaults(case) | own | (lora if is_lora else {"lora_target": targets}) | masks

    def takes_chats(self, case: Training) -> bool:
        return case.args.get("stage") != "pt"

    def takes_documents(self, case: Training) -> bool:
        return case.args.get("stage") == "pt"

    def split_length(self, case: Training) -> int | None:
        length = case.args.get("cutoff_len", _CUTOFF)
        splits = self.takes_documents(case) and case.args.get("packing") is not False
        return length if splits and type(length) is int and length > 0 else None

    def takes_images(self, case: Training) -> bool:
        return self.arguments(case)["template"] in factory_templates(case) and not self.has_dataset(case)

    def refuses_images(self, case: Training) -> tuple[str, str] | None:
        args, templates = self.arguments(case), factory_templates(case)
        if args["stage"] not in ("sft", "dpo", "rm"):
            return f"stage {args['stage']} is judged on text alone.", "Use rows of text."
        if args["template"] == "default" or (templates and args["template"] not in templates):
            fix = f"Set args.template to {templates[0] if templates else 'that of the model'}."
            return f"the template {args['template']} is not for this model's.", fix
        return super().refuses_images(case)

    def has_dataset(self, case: Training) -> bool:
        return bool(case.args.get("dataset") and case.args.get("dataset_dir"))

    def refuses(self, case: Training, row: Arguments) -> tuple[str, str] | None:
        answers = [message for message in row.get("messages", ()) if message["role"] == "assistant"]
        if "text" in row and case.args.get("stage") != "pt":
            return "LLaMA-Factory trains on plain 'text' only in stage pt.", "Add 'stage: pt' to args."
        if answers and case.args.get("stage") == "pt" and (len(answers) > 1 or "tools" in row):
            return "stage pt trains on 'text', or on the answer of a single exchange.", "Use another stage."
        masked = answers[-1:] if self.arguments(case).get("mask_history") else answers
        if any("weight" in message for message in masked):
            fix = "Remove it, or set 'supervise: last-answer' if that is what it means."
            return "LLaMA-Factory would ignore 'weight', and learn an answer that is not to be learnt.", fix
        if any("tool_calls" in message and message["content"].strip() for message in answers):
            return "LLaMA-Factory takes no text beside 'tool_calls'.", "Remove the text of that turn."
        return None

    def checked_by(self, stated: Stated, expected: Expected) -> dict[str, str]:
        plus = ("loraplus_lr_ratio", "loraplus_lr_embedding") if expected.optimizer.rates else ()
        by_check = {
            "setup.effective": [*(_OF_ADAPTER if expected.adapter else ()), *plus, "pure_bf16"],
            "base.loaded": ["pissa_init"],
            "loss.replay": ["stage", *(OF_PREFERENCE if expected.preference else ["moe_aux_loss_coef"])],
            "model.causal": ["neat_packing"],
            "data.labels": ["cutoff_len"],
            "data.coverage": ["val_size", "max_samples"],
        }
        own = {f"args.{name}": check for check, names in by_check.items() for name in names}
        return super().checked_by(stated, expected) | own

    def for_timing(self, args: Arguments, steps: int) -> Arguments:
        unpacked = {"packing": False, "neat_packing": False} if args.get("neat_packing") else {}
        return super().for_timing(args, steps) | unpacked

    def cuts_rows(self, case: Training) -> bool:
        return "cutoff_len" in case.args

    def stores_half(self, settings: Settings) -> bool:
        """accelerate has no fp16 autocast on a CPU, so it computes in the stored dtype."""
        return settings.device == "cpu" and asked_dtype(Stated(settings, settings.args, {}, None)) == "fp16"

    def expect(self, stated: Stated) -> Expected:
        known, kt, earlier = (
            super().expect(stated),
            stated.any_of("use_kt"),
            stated.args.get("adapter_name_or_path"),
        )
        # Unless it is told otherwise, it loads a checkpoint in the dtype that it is stored in.
        stored = (
            (stated.model.stored_dtype,) if stated.model and stated.model.stored_dtype else ("bf16", "fp16")
        )
        kind = str(stated.args.get("finetuning_type", "lora"))
        adam = known.adam and not stated.any_of(*_OTHER_OPTIMIZERS)
        one_rate = adam and not stated.any_of("loraplus_lr_ratio")
        return replace(
            _with_images(stated, _with_data(stated, known)),
            dtypes=("bf16",) if stated.any_of("pure_bf16") else known.dtypes or ("fp32", *stored),
            kt=kt,
            resumes=known.resumes
            and unless(stated.args.get("stage") == "rm", "LLaMA-Factory does not resume a reward model."),
            deterministic=known.deterministic and stated.without("adapter_name_or_path", "may bring dropout"),
            model_as_stored=stated.without(
                "rope_scaling resize_vocab", "makes the model differ from its files"
            ),
            layers_as_stored=unless(
                earlier and (stated.any_of("create_new_adapter") or "," in str(earlier)), _MERGED
            )
            and stated.without(
                "shift_attn mixture_of_depths", "makes the layers differ from the model's own"
            ),
            starts_as_stored=unless(earlier, STARTED),
            adapter_kind=UNSTATED if known.weights else kind.upper(),
            adapter=_adapter(stated) if kind == "lora" else UNSTATED,
            optimizer=_optimizer(stated, known.optimizer),
            adam=adam,
            is_usual_adam=known.is_usual_adam and one_rate and not kt,
        )


RECIPE = LlamaFactory()
