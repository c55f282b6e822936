"""Does a new process, with the reference model and the saved adapter, compute what was trained?"""

from acceptance.checks.case_facts import CaseFacts
from acceptance.checks.declaration import check
from acceptance.checks.findings import NotRunError, exceeds, finding
from acceptance.checks.launches import launch_problem
from acceptance.checks.methods import is_asked_kind
from acceptance.checks.reads import Read
from acceptance.contracts.plan import RELOAD
from acceptance.contracts.rank import Reload
from acceptance.contracts.verdict import CheckResult
from acceptance.recipes._peft import PROMPT_KINDS

# A tolerance may hide a faint adapter that did not load at all; this share of its effect must be there.
_LEAST_EFFECT = 0.1
_READS, _AS_STORED = ("logits_kept",), "given_model model_as_stored"


def _facts(case: CaseFacts) -> Reload | CheckResult:
    case.each("logits_kept", lambda facts: facts.logits_kept)
    problem = launch_problem(case.phase(RELOAD))
    if problem and "OutOfMemoryError" in problem.message:  # The earliest evidence does not say whose.
        raise NotRunError("The reference model did not fit in memory. Run again.")
    if not problem and (reason := case.ranks(RELOAD)[0].reload_declined):
        message = f"The reference model cannot be loaded whole here, and {reason}."
        model = case.plan.model
        # KT reads such files by itself, so they are never loaded whole, however much memory is free.
        if case.expected.kt and model and model.quantised and model.no_reference:
            return finding("not-applicable", message)
        raise NotRunError(f"{message} Run where it fits, or waive the check.")
    return problem or case.each("reload", lambda facts: facts.reload, RELOAD)[0]


def _ensure_prompt_learning_asked(case: CaseFacts) -> None:
    setup = case.setups[0]
    if case.plan.mentions is not None and not is_asked_kind(case.expected, setup):
        raise NotRunError(f"The adapter is of the kind {setup.adapter_kind}. State that as lora.peft_type.")


def _unplanned_randomness(case: CaseFacts) -> CheckResult | None:
    """Random logits are compared in evaluation mode, which would hide it. Tiny models have no dropout."""
    if not case.expected.deterministic:
        return None
    limit = case.tolerance("model.causal")
    for rank, distance in case.each("randomness", lambda facts: facts.randomness).items():
        if exceeds(distance, limit):
            message = "In training mode two passes give different logits, though no dropout was asked for."
            return finding("failed", message, observed=distance, limit=limit, ranks=[rank])
    return None


@check(
    "model.reference",
    "full",
    *_READS,
    Read("randomness", when="deterministic"),
    applies=f"{_AS_STORED} unquantised starts_as_stored",
    tolerance=(1e-4, 2e-2, 1e-1),
)
def model_reference(case: CaseFacts) -> CheckResult:
    if isinstance(facts := _facts(case), CheckResult):
        return facts
    if facts.trainer_modules:
        raise NotRunError(f"The reference process imported {', '.join(facts.trainer_modules)}.")
    if facts.own_start == "prompt learning":
        _ensure_prompt_learning_asked(case)
    if facts.own_start:  # setup.effective holds any other to the case, or to the script's own text.
        return finding(
            "not-applicable", f"The initialisation '{facts.own_start}' changes the logits before training."
        )
    limit, error = case.tolerance("model.reference"), facts.reference_error
    if exceeds(error, limit):
        message = "Before training, the trainer's logits differ from those of transformers' own model."
        return finding("failed", message, observed=error, limit=limit, ranks=[0])
    return _unplanned_randomness(case) or finding(
        "passed", "Before training, the logits are the reference model's.", observed=error, limit=limit
    )


def _judge(case: CaseFacts, stage: str, doing: str) -> CheckResult:
    if isinstance(facts := _facts(case), CheckResult):
        return facts
    errors, setup = case.ranks(RELOAD)[0].errors, case.setups[0]
    if stage == "merge" and setup.adapter_kind in PROMPT_KINDS:
        _ensure_prompt_learning_asked(case)
        return finding(
            "not-applicable", "No adapter that changes a layer was trained, so none can be merged."
        )
    if stage == "merge" and setup.weights:
        raise NotRunError("The model's own weights were trained, and the case plans an adapter to merge.")
    saved = "the saved model" if setup.weights else "the saved adapter"
    if stage in errors:
        return finding("failed", f"{doing} {saved} raised {errors[stage]}", ranks=[0])
    merged = stage == "merge"
    error, effect = (
        (facts.merge_error, facts.merged_effect) if merged else (facts.reload_error, facts.reloaded_effect)
    )
    if error is None or effect is None:
        raise NotRunError(
            "No peft adapter was loaded. A script that saves none must leave 'peft' out of 'offers'."
        )
    lora = setup.lora
    if not merged:
        case.ensure_stated(Read("reload.scalings", RELOAD, nullable=not lora))
    if not merged and lora and facts.scalings != lora.scalings:
        message = "The saved adapter_config.json gives another LoRA scaling than training used."
        return finding("failed", message, observed=str(facts.scalings), limit=str(lora.scalings), ranks=[0])
    name = f"adapter.{stage}"
    # A quantised base is loaded plain here, and the adapter's effect on the two differs a little.
    lenient = case.expected.quantised_on_loading and name not in case.policy.tolerances
    limit = 2 * case.tolerance(name, "bf16") if lenient else case.tolerance(name)
    if exceeds(error, limit) or effect < _LEAST_EFFECT * facts.effect:
        message = (
            f"{doing} {saved} does not give the trained logits. "
            f"Training moved them by {facts.effect:.3g}, and {saved} moves them by {effect:.3g}."
        )
        return finding("failed", message, observed=error, limit=limit, ranks=[0])
    external = any(one.external_tensors for one in case.setups.values())
    aside = " External tensors, which peft cannot load, were left out." if external else ""
    return finding("passed", f"{doing} {saved} gives the trained logits.{aside}", observed=error, limit=limit)


@check(
    "adapter.reload",
    "full",
    *_READS,
    applies=f"{_AS_STORED} saves_peft starts_as_stored",
    tolerance=(1e-4, 2e-2, 1e-1),
)
def adapter_reload(case: CaseFacts) -> CheckResult:
    return _judge(case, "reload", "Loading")


@check(
    "adapter.merge",
    "full",
    *_READS,
    applies=f"{_AS_STORED} saves_peft starts_as_stored unquantised mergeable",
    tolerance=(1e-4, 3e-2, 1.5e-1),
)
def adapter_merge(case: CaseFacts) -> CheckResult:
    return _judge(case, "merge", "Merging")
