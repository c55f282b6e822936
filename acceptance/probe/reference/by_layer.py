"""Compares a causal model with its reference a part at a time, so that it may be of any size."""

from functools import partial
from itertools import pairwise

import torch

from ..subject.roles import has_role
from .comparison import EMBEDDING, HEAD, Comparison
from .deviations import has_outliers, of_states, of_tensors
from .recording import ENTRY, EXIT, CannotRebuildError, Pass
from .rerun import LOGITS, Rerun, Result

# The share of its best score within which a router's scores are tied, beyond what rounding is seen to do.
_TIES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class ByLayer(Comparison):
    """`exact` is always the reference in fp32, and `rounded` the same in the dtype of training."""

    def _rerun(self, recorded: Pass, dtype: torch.dtype) -> Rerun:
        filler = self.filler(recorded, dtype)
        return Rerun(self.model(dtype), filler, recorded, self.recording.vocabulary, len(self.recordings))

    def _compare_ends(self, recorded: Pass, reference: Rerun, in_16_bits: Rerun | None) -> None:
        trained = self.trained(recorded, lambda weight: not weight.startswith(f"{reference.prefix}."))
        trained = [name for name in trained if not (self.recording.tower and has_role(name, "for-images"))]
        exact = reference.ends()
        rounded = in_16_bits.ends() if in_16_bits else exact
        shape = self.shape(recorded)
        found = {ENTRY: recorded.traces[0].values[ENTRY], LOGITS: recorded.logits}
        for point, deviation in of_states(found, exact.values, rounded.values, {}, shape, median=False):
            self.parts[EMBEDDING if point == ENTRY else HEAD].note("forward", "", "output", deviation)
        last = recorded.traces[len(reference.layers) - 1]
        for _, deviation in of_states(
            last.gradients, exact.gradients, rounded.gradients, {}, shape, median=False
        ):
            self.parts[HEAD].note("backward", "", "input", deviation)
        trained = [name for name in trained if name not in exact.bypassing]
        for name, deviation in of_tensors(recorded.gradients, exact.trained, rounded.trained, trained):
            self.parts[EMBEDDING if has_role(name, "embedding") else HEAD].note(
                "backward", name, "tensor", deviation
            )

    def _run_layer(
        self, recorded: Pass, index: int, reference: Rerun, in_16_bits: Rerun | None
    ) -> tuple[Result, Result]:
        choices = recorded.traces[index].choices
        tie = _TIES[self.recording.dtype]
        if in_16_bits is None:
            exact = reference.layer(index, choices, tie)
            return exact, exact
        rounded = in_16_bits.layer(index, choices, None)
        exact = reference.layer(index, choices, tie, rounded.scores)
        if not all(map(torch.equal, rounded.choices, exact.choices)):
            rounded = in_16_bits.layer(index, exact.choices, None)
        return exact, rounded

    def _compare_layer(self, recorded: Pass, index: int, reference: Rerun, in_16_bits: Rerun | None) -> None:
        prefix = f"{reference.prefix}.{index}."
        trace = recorded.traces[index]
        part = self.parts[self.recording.layers[index]]
        shape = self.shape(recorded)
        trained = self.trained(recorded, lambda weight: weight.startswith(prefix))
        exact, rounded = self._run_layer(recorded, index, reference, in_16_bits)
        # A router that does not call topk cannot be followed through a tie, which then changes a few tokens.
        is_followed = [choice.shape for choice in exact.choices] == [choice.shape for choice in trace.choices]
        is_adrift = (
            bool(exact.choices) and not is_followed and has_outliers(trace.values, exact.values, shape)
        )
        if is_adrift:
            part.adrift = True
            modules = reference.layers[index].named_modules(prefix=prefix[:-1])
            routed = tuple(
                name.rpartition(".")[0] + "." for name, _ in modules if has_role(name, "experts-module")
            )
            trained = self.trained(
                recorded, lambda weight: weight.startswith(prefix) and not weight.startswith(routed)
            )
        # What lies between two modules is the layer's own code.
        residual = {EXIT: trace.values[ENTRY]}
        for point, deviation in of_states(
            trace.values, exact.values, rounded.values, residual, shape, median=is_adrift
        ):
            part.note("forward", point.module if point.side == "output" else "", "output", deviation)
        residual = {ENTRY: trace.gradients[EXIT]}
        gradients = (trace.gradients, exact.gradients, rounded.gradients)
        for point, deviation in of_states(*gradients, residual, shape, median=is_adrift):
            part.note("backward", point.module if point.side == "input" else "", "input", deviation)
        for name, deviation in of_tensors(recorded.gradients, exact.trained, rounded.trained, trained):
            part.note("backward", name.partition(f".{index}.")[2], "tensor", deviation)
        for module, (error, noise) in reference.requantised.items():
            if module.startswith(prefix):
                part.note("forward", module.removeprefix(prefix), "weight", {"error": error, "noise": noise})

    def _compare_chain(self, reference: Rerun) -> None:
        """Compares, of all layers, sampled or not, which of them run and the way from each to the next."""

        def name_of(index: int) -> str:
            return f"{reference.prefix.rpartition('.')[2]}.{index}"

        if not self.recording.has_known_names and self.recording.depth != len(reference.layers):
            raise CannotRebuildError(
                "the trainer's largest list of modules is not that of the model's layers"
            )
        order, is_direct = reference.chain()
        self.ensure_same_order(order, name_of)
        for rank, recording in enumerate(self.recordings if is_direct else ()):
            for recorded in recording.passes:
                for pair, (forward, backward) in zip(pairwise(order), recorded.links, strict=False):
                    between = " and ".join(map(name_of, pair))
                    self.links.note(
                        "forward", between, "link", {"error": forward, "noise": 0.0, "rank": rank}
                    )
                    self.links.note(
                        "backward", between, "link", {"error": backward, "noise": 0.0, "rank": rank}
                    )
        for index in self.recording.layers.keys() - set(order):
            reason = f"text does not pass through {name_of(index)}"
            self.recording.declined[index] = reason
            if index in (0, len(reference.layers) - 1):
                self.recording.declined[None] = reason

    def compare(self, recorded: Pass) -> None:
        recording = self.recording
        reference = self._rerun(recorded, torch.float32)
        in_16_bits = None if recording.dtype == torch.float32 else self._rerun(recorded, recording.dtype)
        self._compare_chain(reference)
        if in_16_bits:
            in_16_bits.chain()
        ends = partial(self._compare_ends, recorded, reference, in_16_bits)
        self.attempt([EMBEDDING, HEAD], recording.declined.get(None), ends)
        for index, name in recording.layers.items():
            layer = partial(self._compare_layer, recorded, index, reference, in_16_bits)
            self.attempt([name], recording.declined.get(index), layer)
