"""Which adapter tensors never had a gradient or never moved, and whether routing excuses them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from .. import wire
from ..blame import NotUnderstoodError
from ..naming import matches
from ..observers.history import Snapshot
from ..recorder import joined, names
from ..subject.model_files import expert_count
from ..subject.names import for_any_expert
from ..subject.roles import has_role, is_idle
from ..tasks.sft import CrossEntropy
from ..tensors import Pairs, Tensors, Values
from .registry import analysis
from .replayer import Replayer
from .updates import replay_updates

_DISTURBANCE = 0.5


def _disturbed(replayer: Replayer, values: Tensors, idle: Values) -> Pairs:
    generator = torch.Generator().manual_seed(0)
    for name, flags in idle.items():
        value = values[name]
        noise = _DISTURBANCE * torch.randn(value.shape, generator=generator)
        replayer.adapter[name].by_expert(noise)[~flags] = 0
        yield name, (value + noise).to(value.dtype)


def _may_reach_the_loss(replayer: Replayer, idle: Values, snapshot: Snapshot) -> bool:
    """If the head is given the same, bit for bit, its costly logits need not be made."""
    replayer.restore(snapshot.values)
    before = list(map(replayer.task.digest_of_inputs, snapshot.batches))
    replayer.subject.set_values(_disturbed(replayer, snapshot.values, idle))
    after = list(map(replayer.task.digest_of_inputs, snapshot.batches))
    return any(replayer.peers.gather(None in before or before != after))


def _influence(replayer: Replayer, idle: Values, snapshots: list[Snapshot]) -> tuple[float, float]:
    """An expert is unrouted if the loss does not depend on it. That needs no knowledge of the router."""
    replayer.set_mode(training=True)
    task = replayer.task
    if replayer.job.task == "kto" and "rows" not in replayer.job.analyses:
        task = CrossEntropy(replayer)  # The rows' labels are not known, and each of their answers counts.
    else:
        known = {snapshot.facts.number for snapshot in task.known}
        if not known:
            raise NotUnderstoodError("No step's loss is known, so idle experts cannot be judged.")
        snapshots = [snapshot for snapshot in snapshots if snapshot.facts.number in known]
    if not any(_may_reach_the_loss(replayer, idle, snapshot) for snapshot in snapshots):
        return 0.0, 0.0
    weights = [task.weights(snapshot.batches)[task.default_objective] for snapshot in snapshots]

    def losses(*, disturbed: bool) -> Iterator[float]:
        for snapshot, of_batches in zip(snapshots, weights, strict=True):
            replayer.restore(snapshot.values)
            if disturbed:
                replayer.subject.set_values(_disturbed(replayer, snapshot.values, idle))
            yield replayer.loss(snapshot.batches, of_batches, task)

    first = list(losses(disturbed=False))

    def changes(*, disturbed: bool) -> list[float]:
        return [abs(loss - before) for loss, before in zip(losses(disturbed=disturbed), first, strict=True)]

    by_disturbance = changes(disturbed=True)
    if not any(by_disturbance):  # Then there is nothing for noise to explain.
        return 0.0, 0.0
    influence = max(1.0 if math.isnan(change) else change for change in by_disturbance)
    noise = max(0.0, *changes(disturbed=False))
    return influence, noise


def _in_idle_mixtures(replayer: Replayer, active: Values, judged: list[str]) -> set[str]:
    """The tensors of mixtures in which no expert at all was active. Every token is routed to some expert."""
    mixtures = defaultdict(list)
    for name in judged:
        if replayer.adapter[name].experts:
            mixtures[for_any_expert(name)].append(name)
    found = set()
    for members in mixtures.values():
        flags = torch.cat([active[name] for name in members])
        has_all_experts = len(flags) >= max(expert_count(replayer.job.model), 2)
        if has_all_experts and not flags.any():
            found.update(members)
    return found


def _idle(replayer: Replayer, active: Values, judged: list[str], snapshots: list[Snapshot]) -> wire.Idle:
    idle = {name: ~active[name] for name in judged if not active[name].all()}
    never_run = _in_idle_mixtures(replayer, active, judged)
    experts = {
        name: flags
        for name, flags in idle.items()
        if replayer.adapter[name].experts and name not in never_run
    }
    influence = noise = 0.0
    if any(replayer.peers.gather(bool(experts))):
        influence, noise = _influence(replayer, experts, snapshots)
    return wire.Idle(
        tensors=names(name for name in idle if name not in experts),
        experts=names(
            f"{name}[expert {expert}]" if len(flags) > 1 else name
            for name, flags in experts.items()
            for expert in flags.nonzero().flatten().tolist()
        ),
        influence=influence,
        noise=noise,
    )


def _is_declared_unused(replayer: Replayer, name: str) -> bool:
    return any(matches(name, pattern) for pattern in replayer.job.unused)


def _is_unreached(replayer: Replayer, name: str) -> bool:
    if has_role(name, "reward-bias"):  # A constant that is added to both rewards has no gradient.
        return True
    if replayer.has_other_media and not has_role(name, "for-images"):
        return False
    return is_idle(name, replayer.job.unreached, images=replayer.saw_images)


def _is_used(replayer: Replayer, name: str) -> bool:
    return not (_is_declared_unused(replayer, name) or _is_unreached(replayer, name))


def _waiting(replayer: Replayer) -> set[str]:
    """The factors that have no gradient until their partner, which starts at zero, has moved.

    In an adapter of no known library, they are known by a tensor beside them that starts at zero.
    """
    known = {name for name, entry in replayer.adapter.items() if entry.waits}
    if replayer.subject.trains_weights or replayer.subject.adapters.has_config:
        return known

    module_of = replayer.subject.adapters.module_of
    zero = {name for name in replayer.adapter if not replayer.initial[name].any()}
    modules = {module_of(name) for name in zero if not name.endswith(".bias")}
    partners = {name for name in replayer.adapter if module_of(name) in modules}
    had_gradient = replayer.training.history.had_gradient
    return known | {
        name
        for name in partners
        if not had_gradient[name].any() and (name not in zero or name.endswith(".bias"))
    }


def _idle_unsampled(replayer: Replayer, judged: list[str]) -> tuple[list[str], list[str]]:
    """Returns the tensors outside the sample that never had a gradient, and those that never moved.

    An expert that is stored apart may rightly be idle, and is not judged.
    """
    unsampled = replayer.training.unsampled
    learning_rate = max(min(step.rates or [0]) for step in replayer.training.steps)
    of_ranks = replayer.peers.gather(unsampled.unmoved(learning_rate))
    unchanged_everywhere = set.intersection(*(unchanged for unchanged, _ in of_ranks))
    could_move = set().union(*(movable for _, movable in of_ranks))
    judged = [name for name in judged if not has_role(name, "one-expert")]
    no_gradient = [name for name in judged if name not in unsampled.with_gradient]
    unmoved = [name for name in judged if name in unchanged_everywhere and name in could_move]
    return no_gradient, unmoved


def _with_tensors(idle: wire.Idle, more: list[str]) -> wire.Idle:
    return replace(idle, tensors=joined(idle.tensors, names(more)))


@analysis("coverage", after=("rows",))
def measure_coverage(replayer: Replayer) -> wire.Coverage:
    history = replayer.training.history
    used = [name for name in replayer.adapter if _is_used(replayer, name)]
    # A matrices can only be judged in a run that updates twice.
    updates = sum(step.learning_rate > 0 < step.grad_norm for step in replayer.training.steps)
    waiting = set() if updates > 1 else _waiting(replayer)
    judged = [name for name in used if name not in waiting]
    learning = [snapshot for snapshot in replayer.snapshots if snapshot.facts.learning_rate > 0]
    redone = replay_updates(replayer)
    rounded_away = [name for name in redone.rounded_away if name in judged and not history.moved[name].any()]
    for name in rounded_away:
        history.moved[name] = history.had_gradient[name]
    no_gradient = _idle(replayer, history.had_gradient, judged, replayer.snapshots)
    alike = len(learning) == len(replayer.snapshots) and all(
        history.had_gradient[name].equal(history.moved[name]) for name in judged
    )
    if all(replayer.peers.gather(alike)):
        unmoved = no_gradient
    else:
        unmoved = _idle(replayer, history.moved, judged, learning)
    others = [name for name in replayer.subject.unsampled if _is_used(replayer, name)]
    if others:
        others_without_gradient, others_unmoved = _idle_unsampled(replayer, others)
        no_gradient = _with_tensors(no_gradient, others_without_gradient)
        unmoved = _with_tensors(unmoved, others_unmoved)
    trained = [*replayer.adapter, *replayer.subject.unsampled]
    declared = sum(_is_declared_unused(replayer, name) for name in trained)
    return wire.Coverage(
        units=sum(len(history.moved[name]) for name in judged) + len(others),
        unused=declared,
        unreached=len(trained) - len(used) - len(others) - declared,
        waiting=len(used) - len(judged),
        no_gradient=no_gradient,
        unmoved=unmoved,
        updates=[redone.worst[step] for step in sorted(redone.worst)],
        without_formula=sum(name not in redone.judged for name in used),
        coarse=sum(
            replayer.adapter[name].parameter.element_size() < 4
            and name not in replayer.training.final_masters
            for name in used
        ),
        rounded_away=len(rounded_away),
    )
