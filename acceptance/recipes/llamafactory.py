"""LLaMA-Factory, and KTransformers through it."""

from dataclasses import replace

from acceptance.contracts.config import Case, Training
from acceptance.contracts.expected import UNSTATED, Adapter, Expected, Supervision, Unknown, unless
from acceptance.contracts.plan import Settings
from acceptance.errors import UsageError
from acceptance.recipes._hugging_face import (
    CUSTOM,
    DORA,
    REWRITES,
    STARTED,
    OnTrainer,
    adapter_of,
    asked_dtype,
)
from acceptance.recipes._recipe import Arguments, Stated

_CUSTOM_LOSS = ("moe_aux_loss_coef", "use_asft_loss", "use_dft_loss", "use_eaft_loss")
_OTHER_OPTIMIZERS = ("use_adam_mini", "use_badam", "use_muon", "use_galore", "use_apollo")
_MERGED = "Earlier adapters are merged into the model, so it differs from its files."


def _adapter(stated: Stated) -> Adapter | Unknown:
    rank, targets = stated.number("lora_rank"), stated.args.get("lora_target")
    names = [name.strip() for name in targets.split(",")] if isinstance(targets, str) else targets
    config = {"r": rank, "lora_alpha": stated.number("lora_alpha") or 2 * rank}
    args = stated.args | config | {"target_modules": "all-linear" if names == ["all"] else names}
    own = stated.without("adapter_name_or_path use_llama_pro", "decides where the adapter is")
    return own and adapter_of(replace(stated, args=args))


def _with_data(stated: Stated, known: Expected) -> Expected:
    stage = stated.args.get("stage", "sft")
    supervision = Supervision(
        prompts=stated.any_of("train_on_prompt"),
        last_answer_only=stated.any_of("mask_history"),
        own_template=stated.args.get("template", "default") != "default",
        may_cut=bool(known.supervision and known.supervision.may_cut) or stated.any_of("cutoff_len"),
    )
    other = stage not in ("sft", "pt")
    custom = not stated.settings.objective and (other or stated.any_of(*_CUSTOM_LOSS))
    return replace(
        known,
        task=Unknown(f"Stage {stage} does not train on cross-entropy.") if other else "sft",
        objective=CUSTOM if custom else known.objective,
        supervision=unless(stage != "sft", f"Stage {stage} does not train on prompts and answers.")
        and stated.without("dataset tokenized_path", "replaces the case's data")
        and supervision,
        every_row=stated.without("val_size max_samples streaming", "changes which rows make an epoch"),
        shuffles=known.shuffles and not stated.any_of("disable_shuffling"),
        full_windows=known.full_windows
        and not stated.any_of("neat_packing", "dataset", "max_samples", "val_size"),
    )


class LlamaFactory(OnTrainer):
    needs = ("llamafactory",)
    entry_modules = ("llamafactory.train.tuner",)
    counts = (*OnTrainer.counts, "lora_rank")
    flags = (*OnTrainer.flags, "pure_bf16")

    def validate(self, name: str, case: Case) -> None:
        super().validate(name, case)
        if case.args.get("finetuning_type", "lora") != "lora":
            raise UsageError(
                f"cases.{name}.args: the checks judge LoRA training.", "Remove 'finetuning_type'."
            )

    def defaults(self, case: Training) -> Arguments:
        # Its "all" does not find GPT-2's Conv1D layers.
        targets = "c_attn,c_proj,c_fc" if case.model == "tiny:gpt2" else "all"
        lora = {"lora_target": targets, "lora_rank": 8, "lora_alpha": 24, "lora_dropout": 0.0}
        own = {"stage": "sft", "do_train": True, "finetuning_type": "lora", "template": "default"}
        unmasked = {"train_on_prompt": True} if case.data == "builtin:unmasked" else {}
        return super().defaults(case) | own | lora | unmasked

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
        adam = known.adam and not stated.any_of(*_OTHER_OPTIMIZERS)
        one_rate = adam and not stated.any_of("loraplus_lr_ratio")
        return replace(
            _with_data(stated, known),
            dtypes=("bf16",) if stated.any_of("pure_bf16") else known.dtypes or ("fp32", *stored),
            kt=kt,
            deterministic=known.deterministic and stated.without("adapter_name_or_path", "may bring dropout"),
            true_gradient=unless(stated.any_of("use_dora"), DORA),
            quantised_on_loading=stated.any_of("quantization_bit"),
            base_as_stored=unless(stated.any_of("pissa_init"), REWRITES),
            model_as_stored=stated.without(
                "rope_scaling resize_vocab", "makes the model differ from its files"
            ),
            layers_as_stored=unless(
                earlier and (stated.any_of("create_new_adapter") or "," in str(earlier)), _MERGED
            )
            and stated.without(
                "shift_attn mixture_of_depths", "makes the layers differ from the model's own"
            ),
            starts_plain=unless(earlier, STARTED),
            adapter=_adapter(stated),
            schedule=known.schedule if one_rate else UNSTATED,
            adam=adam,
            plain_adam=known.plain_adam and one_rate and not kt,
        )


RECIPE = LlamaFactory()
