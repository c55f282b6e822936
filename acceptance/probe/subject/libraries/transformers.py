"""transformers' models: the names of their arguments, their outputs, and their parts."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, reduce
from typing import Any

import torch

from ...blame import NotUnderstoodError
from ...encoding import IGNORED
from ...layouts import Layout, shape_of
from ...patching import Undo, wrap
from ...tensors import tensors_in
from ...weight_files import Stored
from ..architecture import Architecture, Outputs, Reference, as_rows
from ..batch import Batch, Call
from ..images import PIXELS, Images, has_processor, load_processor
from ..model_files import ModelFiles
from ..names import name_in_files
from ..roles import has_role

_MODULES = ("transformers.models.", "transformers_modules.")
# With any of these a model may take a fused path and return no logits, or only some.
_LOSS_INPUTS = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "num_logits_to_keep")
_SOUND = ("input_features", "input_values")
_ROPE = ("rope_scaling", "rope_parameters", "max_position_embeddings")
_HEADS = {
    "ForSequenceClassification": "sequence-classification",
    "ForTokenClassification": "token-classification",
    "ForMaskedLM": "other",
    "ForQuestionAnswering": "other",
    "ForMultipleChoice": "other",
}
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
"""A model that comes with its own code may not say which module its head is."""


def _library_class(module: torch.nn.Module) -> type | None:
    """FSDP2 and trainers derive classes of their own."""
    kinds = (kind for kind in type(module).__mro__ if kind.__module__.startswith(_MODULES))
    return next((kind for kind in kinds if hasattr(kind, "get_input_embeddings")), None)


def _beside_the_tokens(labels: torch.Tensor, ids: torch.Tensor, kept: Any) -> torch.Tensor:
    """With `logits_to_keep`, labels are given only for the positions whose logits are kept."""
    if labels.shape[1] >= ids.shape[1] or kept is None:
        return labels
    every = torch.arange(ids.shape[1])
    places = every[kept.cpu()] if torch.is_tensor(kept) else every[-labels.shape[1] :]
    whole = torch.full_like(ids, IGNORED)
    whole[:, places[:-1] + 1] = labels[:, 1:]
    return whole


def follow_renaming(files: ModelFiles, model: torch.nn.Module, *, preferred: bool = True) -> None:
    """Lets each tensor be found under the name that transformers gives it in this model."""
    with suppress(ImportError):  # Before version 5, names in memory were those of the files.
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]

        def new_name(key: str) -> str:
            return reduce(lambda name, rule: str(rule.rename_source_key(name)[0]), rules, key)

        files.rename(new_name, preferred=preferred)


def let_gradients_through_experts(module: torch.nn.Module) -> list[Undo]:
    """DeepSeek's own code, and Kimi's after it, has one way through its experts, and that under no_grad."""
    undecorated = getattr(getattr(module, "moe_infer", None), "__wrapped__", None)
    if undecorated is None:
        return []
    return [wrap(module, "moe_infer", lambda _decorated, *args: undecorated(module, *args))]


class Transformers(Architecture):
    has_known_names = True

    @staticmethod
    def is_model(module: torch.nn.Module) -> bool:
        # A model of the user's own that derives from PreTrainedModel takes the same arguments.
        return hasattr(type(module), "base_model_prefix") and hasattr(type(module), "get_input_embeddings")

    @cached_property
    def body(self) -> torch.nn.Module:
        models = [module for module in self.model.modules() if self.is_model(module)]
        return next((model for model in models if _library_class(model)), models[0])

    @cached_property
    def _class(self) -> type:
        return _library_class(self.body) or type(self.body)

    @cached_property
    def _config(self) -> Any:
        config = self.body.config
        return config.get_text_config() if hasattr(config, "get_text_config") else config

    @cached_property
    def _seen_head(self) -> str:
        """What the model predicts, in the words of the config's `head`."""
        for ending, head in _HEADS.items():
            if self._class.__name__.endswith(ending):
                return head
        if getattr(self.body.config, "is_encoder_decoder", False) and self.head is not None:
            return "seq2seq"
        has_head = self.head is not None or self._class.__name__.endswith(_GENERATING)
        return "causal" if has_head else "other"

    @cached_property
    def _scorer(self) -> torch.nn.Module | None:
        """A reward model's last layer, whose output at each token is wanted."""
        is_reward_model = self.job.head == "causal" and self._seen_head == "sequence-classification"
        return self.body._modules.get("score") if is_reward_model else None

    @property
    def _has_own_wrapper(self) -> bool:
        """Whether the model that is called is a module of the user's, with arguments of its own."""
        outer = next(iter(self.model.modules()))
        libraries = ("transformers", "peft.", "trl.", "llamafactory.")
        return not any(kind.__module__.startswith(libraries) for kind in type(outer).__mro__)

    # What a call means.

    def _name_arguments(self, batch: Batch) -> None:
        if self._has_own_wrapper and "input_ids" not in batch.call.kwargs:
            super()._name_arguments(batch)
            return
        given = {key: value for key, value in batch.call.kwargs.items() if isinstance(value, torch.Tensor)}
        if len(batch.call.args) > 1 and isinstance(batch.call.args[1], torch.Tensor):
            given.setdefault("attention_mask", batch.call.args[1])
        beside = {key: value for key, value in given.items() if value.shape == batch.ids.shape}
        batch.mask = beside.get("attention_mask")
        batch.positions = beside.get("position_ids")
        batch.aligned = given.get("shift_labels")
        batch.decoder_ids = given.get("decoder_input_ids")
        labels = given.get("labels")
        if labels is None or labels.is_floating_point():
            return
        if self.job.head != "causal":
            batch.aligned = labels.reshape(len(labels), -1)
        elif labels.dim() == 2:
            batch.labels = _beside_the_tokens(labels, batch.ids, batch.call.kwargs.get("logits_to_keep"))

    def has_other_media(self, batch: Batch) -> bool:
        return any(key.startswith(_SOUND) for key in batch.call.kwargs)

    def shows_images(self, batch: Batch) -> bool:
        """For a batch of text, a trainer may add an image that the mask hides, so that the tower runs."""
        places = self.image_places(batch)
        is_hidden = bool(places.any()) and not (places & batch.attended).any()
        return any(key.startswith(PIXELS) for key in batch.call.kwargs) and not is_hidden

    @cached_property
    def images(self) -> Images | None:
        if not (
            self.job.given_model
            and hasattr(self.body.config, "vision_config")
            and has_processor(self.job.model)
        ):
            return None
        try:
            return Images(load_processor(self.job.model, self.job.args))
        except Exception:
            if self.job.has_images:
                raise
        return None  # Text needs no processor.

    def image_places(self, batch: Batch) -> torch.Tensor:
        names = (f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index"))
        tokens = [token for name in names if isinstance(token := getattr(self.body.config, name, None), int)]
        has_media = any(key.startswith((PIXELS, *_SOUND)) for key in batch.call.kwargs)
        return torch.isin(batch.ids, torch.tensor(tokens * has_media, dtype=batch.ids.dtype))

    def watch_positions(self, note: Callable[[torch.Tensor], None]) -> list[Undo]:
        def before(_module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            note(kwargs["position_ids"] if "position_ids" in kwargs else args[1])

        rotary = getattr(self.language_model, "rotary_emb", None)
        return [] if rotary is None else [rotary.register_forward_pre_hook(before, with_kwargs=True).remove]

    # Calling it again.

    @property
    def takes_any_text(self) -> bool:
        return not self._has_own_wrapper and self.outer_head is None

    def ensure_planned_head(self) -> None:
        planned = self.job.head
        seen = self._seen_head
        if self.outer_head is not None or self._has_own_wrapper or seen.endswith(planned):
            return
        if self._scorer is not None and self.job.task != "sft":
            return
        raise NotUnderstoodError(
            f"The model is a {self._class.__name__}, and the case plans a {planned} head. "
            f"If that model is meant, set 'head: {seen}'."
        )

    def decoder_tokens(self, targets: torch.Tensor) -> torch.Tensor:
        """Returns what a decoder is to be given for those targets: its start token, then all but the last."""
        padding = self.padding_token() or 0
        start = getattr(self.body.config, "decoder_start_token_id", None)
        if self._setting("model_type") in ("mbart", "plbart"):  # They start from the language's token.
            last = (targets != IGNORED).sum(dim=1, keepdim=True).clamp(min=1) - 1
            first = targets.gather(1, last)
        else:
            first = torch.full_like(targets[:, :1], padding if start is None else start)
        shifted = torch.cat([first, targets[:, :-1]], dim=1)
        return shifted.masked_fill(shifted == IGNORED, padding)

    def call_for_logits(self, batch: Batch, *, router_logits: bool = False) -> Call:
        if self._has_own_wrapper:
            return batch.call
        # Flags such as `skip_logits` or `fused_lm_head` select a fused loss as well.
        given = batch.call.kwargs.items()
        kwargs = {key: value for key, value in given if key not in _LOSS_INPUTS and value is not True}
        if router_logits:
            kwargs["output_router_logits"] = True
        if self._seen_head == "seq2seq" and batch.decoder_ids is None:
            kwargs["decoder_input_ids"] = self.decoder_tokens(batch.targets)
        return Call(batch.call.args, kwargs)

    def sample(self, like: Batch, ids: torch.Tensor, mask: torch.Tensor) -> Batch:
        if self._has_own_wrapper:
            return super().sample(like, ids, mask)
        batch = Batch(Call((), {"input_ids": ids, "attention_mask": mask}), ids, mask)
        batch.random_state = like.random_state
        if "token_type_ids" in like.call.kwargs and hasattr(self.body.config, "vision_config"):
            batch.call.kwargs["token_type_ids"] = torch.zeros_like(ids)  # It marks images, and is required.
        if self._setting("use_cache") is not None:
            batch.call.kwargs["use_cache"] = False
        if self._seen_head == "seq2seq":
            batch.decoder_ids = batch.call.kwargs["decoder_input_ids"] = ids.flip(1)
        elif getattr(self.body.config, "is_encoder_decoder", False):
            # Such a classifier reads the state at the end token, and wants as many of them in each row.
            end = self._setting("eos_token_id")
            ids[ids == end] = ids.min() if ids.min() != end else end + 1
            ids[range(len(ids)), (mask.sum(dim=1) - 1).tolist()] = end
        return batch

    def run(self, call: Call, batch: Batch, model: torch.nn.Module | None = None) -> Outputs:
        if self._has_own_wrapper and model is None:
            return super().run(call, batch)
        model = model or self.model
        scores: list[torch.Tensor] = []
        with ExitStack() as hooks:
            if self._scorer is not None:
                hook = self._scorer.register_forward_hook(lambda _module, _args, out: scores.append(out))
                hooks.callback(hook.remove)
            output = model(*call.args, **call.kwargs)
        outputs = self._outputs(output, batch, has_value_head=hasattr(model, "v_head"))
        logits = scores[-1] if scores else outputs.logits
        tokens = batch.ids.shape[1]
        if self._seen_head != "seq2seq" and logits.shape[1] > tokens > 0:
            logits = logits[:, -tokens:]  # Prompt tuning puts tokens of its own first.
        return outputs._replace(logits=logits)

    def _outputs(self, output: Any, batch: Batch, *, has_value_head: bool) -> Outputs:
        logits = self.through_outer_head(output, batch)
        if logits is not None:
            return Outputs(logits)
        if isinstance(output, Mapping) and output.get("logits") is not None:
            logits = as_rows(output["logits"], len(batch.ids))
            return Outputs(logits, None, output.get("router_logits"), output.get("aux_loss"))
        values = output[2] if has_value_head and isinstance(output, tuple) else None
        first = next(tensor for tensor in tensors_in(output) if tensor.dim() > 1)
        return Outputs(as_rows(first, len(batch.ids)), values)

    # Its parts.

    @property
    def embedding(self) -> torch.nn.Module | None:
        with suppress(NotImplementedError):
            return self.body.get_input_embeddings()
        return super().embedding

    @property
    def head(self) -> torch.nn.Module | None:
        return self.body.get_output_embeddings()

    def _setting(self, name: str) -> Any:
        return getattr(self._config, name, None)

    def padding_token(self) -> int | None:
        token: int | None = self._setting("pad_token_id")
        return token

    @property
    def experts_per_token(self) -> int | None:  # type: ignore[override]
        count: int | None = self._setting("num_experts_per_tok")
        return count

    @property
    def layer_kinds(self) -> list[Any]:  # type: ignore[override]
        return list(self._setting("layer_types") or ())

    def auxiliary_loss_weight(self, stated: float | None, batches: list[Batch]) -> float:
        """Unless it is stated, it is the model's own, if the model was asked for its routers' logits."""
        if not hasattr(self._config, "output_router_logits"):
            return 0.0
        if stated is not None:
            return stated
        is_asked = any(batch.call.kwargs.get("output_router_logits") for batch in batches)
        if is_asked or self._config.output_router_logits:
            return float(self._setting("router_aux_loss_coef") or 0)
        return 0.0

    def logit_transforms(self) -> list[Any]:
        cap = self._setting("final_logit_softcapping") or 1
        scale = self._setting("logit_scale") or 1
        divisor = self._setting("logits_scaling") or 1
        return [
            lambda logits: logits,
            lambda logits: logits * scale / divisor,
            lambda logits: (logits / cap).tanh() * cap,
        ]

    def is_linear(self, module: torch.nn.Module) -> bool:
        return super().is_linear(module) or type(module).__name__ == "Conv1D"

    def predicts_next_tokens(self) -> bool:
        return self.reference().is_causal or self._scorer is not None

    @property
    def reads_from_the_left(self) -> bool:
        return any(getattr(module, "is_causal", False) is True for module in self.body.modules()) and not (
            getattr(self.body.config, "is_encoder_decoder", False)
        )

    # Its files.

    def stored_vocabulary(self, files: ModelFiles) -> list[int]:
        name = next((name for name, module in self.body.named_modules() if module is self.embedding), "")
        stored = files.lookup(f"{name_in_files(name)}.weight")
        return list(stored.shape[:1]) if stored else []

    def open_files(self, files: ModelFiles) -> None:
        """The candidate's rules of renaming may be wrong, and are followed only where most names differ."""
        names = [name_in_files(name) for name, _ in self.body.named_parameters() if "lora_" not in name]
        found = sum(files.lookup(name) is not None for name in names)
        prefix = f"{self.body.base_model_prefix}."
        if 2 * found >= len(names):
            return
        if 2 * sum(files.lookup(prefix + name) is not None for name in names) > len(names):
            # The backbone alone is trained, and the files are of a model with a head.
            files.rename(lambda key: key.removeprefix(prefix), preferred=False)
        else:
            follow_renaming(files, self.body, preferred=not found)

    def stored(self, files: ModelFiles, name: str, tensor: torch.Tensor, layout: Layout) -> Stored | None:
        stored = files.find(name, tuple(shape_of(tensor)))
        # A head for another number of classes starts anew.
        if stored and has_role(name, "new-head") and stored.shape != tuple(shape_of(tensor)):
            return None
        return stored

    def reference(self) -> Reference:
        is_causal = self._seen_head == "causal" or (self.outer_head is not None and self.job.head == "causal")
        if _library_class(self.body) is None or self.outer_head is not None:
            return Reference(is_causal=is_causal)
        config = {}
        if self.job.args.get("rope_scaling"):
            config = {key: value for key, value in self._config.to_dict().items() if key in _ROPE}
        if self._seen_head.endswith("classification"):
            config["num_labels"] = self.body.config.num_labels
            config["pad_token_id"] = self.padding_token() or 0
        is_remote = self._class.__module__.startswith("transformers_modules")
        return Reference(self._class.__name__, is_remote, config, is_causal)


ARCHITECTURE = Transformers
