"""Whether a check can apply to a case. This follows from the plan alone, never from missing evidence."""

from collections.abc import Callable

from acceptance.contracts.catalog import SERVING_CHECKS, within_depth
from acceptance.contracts.plan import CasePlan

Rule = Callable[[CasePlan], str | None]

_OFFERS = {
    "model": "train the model that it is given",
    "data": "train on the data that it is given",
    "peft": "save a peft adapter",
    "resume": "save and resume checkpoints",
}


def _offer(name: str) -> Rule:
    reason = f"The script does not offer to {_OFFERS[name]} ('{name}' is not under 'offers')."
    return lambda plan: None if plan.settings.provides(name) else reason


def _argument(consequence: str, *names: str) -> Rule:
    return lambda plan: next((f"'{name}' {consequence}." for name in names if plan.args.get(name)), None)


def _known_objective(plan: CasePlan) -> str | None:
    custom = plan.settings.planned_objective == "custom"
    return "The case's objective is custom, so it cannot be recomputed from logits." if custom else None


def _true_derivative(plan: CasePlan) -> str | None:
    dora = plan.lora.get("use_dora") or plan.args.get("use_dora")
    return "DoRA treats its weight norm as a constant, so its gradient is not the slope." if dora else None


def _cross_entropy(plan: CasePlan) -> str | None:
    stage = plan.args.get("stage", "sft")
    return None if stage in ("sft", "pt") else f"Stage {stage} does not train on cross-entropy."


def _supervised(plan: CasePlan) -> str | None:
    stage = plan.args.get("stage", "sft")
    return None if stage == "sft" else f"Stage {stage} does not train on prompts and answers."


def _unquantised(plan: CasePlan) -> str | None:
    quantised = plan.settings.quantised or (plan.model is not None and plan.model.quantised)
    return "The base model is quantised." if quantised else None


def _base_untouched(plan: CasePlan) -> str | None:
    method = plan.lora.get("init_lora_weights", True)
    moves = plan.args.get("pissa_init") or method not in (True, False, "gaussian")
    return "The adapter's initialisation rewrites the base weights." if moves else None


def _starts_plain(plan: CasePlan) -> str | None:
    started = plan.lora.get("init_lora_weights") is False or plan.args.get("adapter_name_or_path")
    return "The adapter changes the logits before training begins." if started else None


def _without_kt(plan: CasePlan) -> str | None:
    return "An adapter trained under KT cannot be merged." if plan.settings.uses_kt else None


def _several_ranks(plan: CasePlan) -> str | None:
    return None if plan.settings.ranks > 1 else "The case has one rank."


def _several_steps(plan: CasePlan) -> str | None:
    return (
        "The case has one step, so there is nothing to resume." if plan.args.get("max_steps") == 1 else None
    )


def _learns(plan: CasePlan) -> str | None:
    return "The learning rate is 0." if plan.args.get("learning_rate") == 0 else None


def _whole_sequences(plan: CasePlan) -> str | None:
    sliced = plan.settings.sequence_parallel > 1
    return "Under sequence parallelism, ranks cannot each run rows of their own." if sliced else None


def _one_adapter(plan: CasePlan) -> str | None:
    given = plan.args.get("adapter_name_or_path")
    merged = given and (plan.args.get("create_new_adapter") or "," in str(given))
    return "Earlier adapters are merged into the model, so it differs from its files." if merged else None


_PLAIN_LAYERS = (
    _offer("model"),
    _whole_sequences,
    _one_adapter,
    _argument("makes the layers differ from the model's own", "shift_attn", "mixture_of_depths"),
)
_OUR_DATA = (_offer("data"), _supervised, _argument("replaces the case's data", "dataset", "tokenized_path"))
_ALL_ROWS = (
    *_OUR_DATA,
    _argument("changes which rows make an epoch", "val_size", "max_samples", "streaming"),
)
_PLAIN_BASE = (
    _offer("model"),
    _argument("makes the model differ from its files", "rope_scaling", "resize_vocab"),
)
_RESUME = (
    _offer("resume"),
    _several_steps,
    _argument("leaves the optimizer out of checkpoints", "save_only_model"),
)

_RULES: dict[str, tuple[Rule, ...]] = {
    "adapter.moved": (_learns,),
    "model.layers": _PLAIN_LAYERS,
    "grad.layers": _PLAIN_LAYERS,
    "loss.replay": (_known_objective,),
    "grad.replay": (_known_objective,),
    "grad.slope": (_known_objective, _true_derivative),
    "base.loaded": (_offer("model"), _unquantised, _base_untouched),
    "ranks.in-sync": (_several_ranks,),
    "loss.falls": (_cross_entropy, _learns),
    "data.labels": _OUR_DATA,
    "data.sharding": (_several_ranks, *_ALL_ROWS),
    "data.coverage": _ALL_ROWS,
    "model.reference": (*_PLAIN_BASE, _unquantised, _starts_plain),
    "adapter.reload": (*_PLAIN_BASE, _offer("peft"), _starts_plain),
    "adapter.merge": (*_PLAIN_BASE, _offer("peft"), _starts_plain, _unquantised, _without_kt),
    "resume.state": _RESUME,
    "resume.data": (*_RESUME, _argument("asks for the data to start again", "ignore_data_skip")),
    "resume.continuity": (*_RESUME, _argument("asks for the data to start again", "ignore_data_skip")),
    "loss.overfit": (_offer("data"),),
    "loss.holdout": (_offer("model"), _whole_sequences),
    "baseline.drift": (lambda plan: plan.no_baseline,),
}


def is_asked_for(check: str, plan: CasePlan) -> bool:
    settings = plan.settings
    if settings.serve:
        return check in SERVING_CHECKS
    opted: dict[str, object] = {
        "loss.overfit": settings.overfit,
        "loss.holdout": settings.holdout,
        "baseline.drift": settings.baseline,
    }
    opted |= {"perf.throughput": settings.perf, "perf.memory": settings.perf}
    return within_depth(check, settings.depth) or opted.get(check) is not None


def why_not_applicable(check: str, plan: CasePlan) -> str | None:
    return next((reason for rule in _RULES.get(check, ()) if (reason := rule(plan))), None)


def applies(check: str, plan: CasePlan) -> bool:
    return is_asked_for(check, plan) and why_not_applicable(check, plan) is None
