"""The user's own script. It is held only to what its case states, and to what it offers."""

from dataclasses import replace

from acceptance.contracts.config import Training
from acceptance.contracts.expected import UNSTATED, Expected, Optimizer, Premise, Supervision, unless
from acceptance.probe.preference import HELD, OBJECTIVES, from_trl
from acceptance.recipes import _optimizer
from acceptance.recipes._hugging_face import CUSTOM, WithArguments
from acceptance.recipes._methods import OF_PREFERENCE, on_pairs, preference_of
from acceptance.recipes._peft import adapter_of, kind_of
from acceptance.recipes._recipe import Arguments, Stated

_LIMITS = ("max_length", "max_seq_length", "cutoff_len")


def _optimizer_of(stated: Stated) -> Optimizer:
    """A Trainer that makes its own optimizer or schedule is held to its arguments too."""
    args = {name: value for name, value in stated.told.items() if value is not None}
    if stated.any_of("warmup_steps", "warmup_ratio"):
        args |= {"warmup_steps": 0, "warmup_ratio": 0}
    known = _optimizer.optimizer_of(args | stated.args, usual_groups="optim" in stated.told)
    return replace(known, rates=dict(stated.settings.rates))


def _supervision(stated: Stated, known: Supervision) -> Supervision:
    """With the names of TRL's SFTConfig."""
    args = stated.told | stated.args
    strategy = args.get("packing_strategy") if args.get("packing") else None
    return replace(
        known,
        own_template=True,
        splits=strategy not in (None, "bfd", "ffd"),
        isolates=bool(args.get("padding_free") or args.get("neat_packing"))
        or strategy not in (None, "wrapped"),
        template="chat" if "template" in stated.settings.offers else "maybe-chat",
    )


class Script(WithArguments):
    entry_modules = ("torch", "transformers")
    keys = ("script", "offers", "sharding", "rates", "lora")
    lacking = "the script recipe needs 'script': a file, -m and a module, or a command, then its arguments."

    def cuts_rows(self, case: Training) -> bool:
        return any(case.args.get(name) for name in _LIMITS)

    def takes_chats(self, case: Training) -> bool:
        return "chat" in case.offers

    def takes_pairs(self, case: Training) -> bool | None:
        return None if case.objective == "custom" and not case.supervise else super().takes_pairs(case)

    def lora(self, case: Training) -> Arguments:
        return dict(case.lora)

    def expect(self, stated: Stated) -> Expected:
        """Of LLaMA-Factory's names, it knows those that can mean nothing else."""
        settings, given = stated.settings, super().expect(stated)
        known = super().expect(own := replace(stated, args=dict(settings.args)))

        def offers(name: str, what: str) -> Premise:
            reason = f"The script does not offer to {what} ('{name}' is not under 'offers')."
            return unless(name not in settings.offers, reason)

        data = offers("data", "train on the data that it is given")
        router = [
            own.number(n)
            for n in ("router_aux_loss_coef", "moe_aux_loss_coef")
            if own.args.get(n) is not None
        ]
        is_lora = stated.lora and kind_of(stated.lora) == "LORA"
        expected = replace(
            known,
            objective=CUSTOM
            if own.args.get("loss_type") == "dft" and not settings.objective
            else known.objective,
            router=router[0] if router else UNSTATED,
            may_sum_over_ranks=True,
            kt=stated.any_of("use_kt") or UNSTATED,
            given_model=offers("model", "train the model that it is given"),
            adapter_kind=kind_of(stated.lora) if "peft_type" in stated.lora else UNSTATED,
            adapter=adapter_of(stated.lora, whole=False) if is_lora else UNSTATED,
            saves_peft=offers("peft", "save a peft adapter"),
            given_data=data,
            supervision=data and known.supervision and _supervision(own, known.supervision),
            limit=int(max(map(own.number, _LIMITS))) or UNSTATED,
            shuffles=known.shuffles and "shuffle" in settings.offers,
            epochs=given.epochs,
            ends_with_epochs=known.ends_with_epochs and given.ends_with_epochs,
            optimizer=_optimizer_of(own),
            checkpoints=offers("resume", "save and resume checkpoints"),
            resumes=given.resumes,
        )
        if not (settings.objective and settings.objective in OBJECTIVES):
            return expected
        of_factory = own.args.keys() & set(OF_PREFERENCE)
        preference = (
            preference_of(own, settings.objective)
            if of_factory
            else from_trl(settings.objective, own.told | own.args)
        )
        return on_pairs(expected, settings.objective, preference)

    def holders(self, stated: Stated, expected: Expected) -> dict[str, str]:
        own = dict.fromkeys(_LIMITS, "data.labels")
        own |= dict.fromkeys(("router_aux_loss_coef", "moe_aux_loss_coef"), "loss.replay")
        own |= dict.fromkeys((*HELD, *OF_PREFERENCE) if expected.preference else (), "loss.replay")
        return super().holders(stated, expected) | {f"args.{name}": check for name, check in own.items()}


RECIPE = Script()
