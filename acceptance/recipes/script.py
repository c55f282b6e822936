"""The user's own script. It is held only to what its case states, and to what it offers."""

from dataclasses import replace

from acceptance.contracts.config import Training
from acceptance.contracts.expected import UNSTATED, Expected, Premise, Supervision, unless
from acceptance.recipes._hugging_face import DORA, REWRITES, WithArguments
from acceptance.recipes._recipe import Stated


class Script(WithArguments):
    entry_modules = ("torch", "transformers")
    keys = ("script", "offers", "sharding")
    lacking = "the script recipe needs 'script': the file to run, then its arguments."

    def cuts_rows(self, case: Training) -> bool:
        return "cutoff_len" in case.args

    def expect(self, stated: Stated) -> Expected:
        """Of LLaMA-Factory's names, it knows those that can mean nothing else."""
        settings, given = stated.settings, super().expect(stated)
        known = super().expect(replace(stated, args=dict(settings.args)))

        def offers(name: str, what: str) -> Premise:
            reason = f"The script does not offer to {what} ('{name}' is not under 'offers')."
            return unless(name not in settings.offers, reason)

        data = offers("data", "train on the data that it is given")
        may_cut = bool(known.supervision and known.supervision.may_cut) or stated.any_of("cutoff_len")
        return replace(
            known,
            may_sum_over_ranks=True,
            true_gradient=unless(stated.any_of("use_dora"), DORA),
            kt=stated.any_of("use_kt") or UNSTATED,
            given_model=offers("model", "train the model that it is given"),
            quantised_on_loading=stated.any_of("quantization_bit"),
            base_as_stored=unless(stated.any_of("pissa_init"), REWRITES),
            saves_peft=offers("peft", "save a peft adapter"),
            given_data=data,
            supervision=data
            and Supervision(stated.any_of("train_on_prompt"), stated.any_of("mask_history"), True, may_cut),
            shuffles=known.shuffles and "shuffle" in settings.offers,
            epochs=given.epochs,
            ends_with_epochs=known.ends_with_epochs and given.ends_with_epochs,
            checkpoints=offers("resume", "save and resume checkpoints"),
            resumes=given.resumes,
        )


RECIPE = Script()
