"""Faults on an image's way from its file to the loss."""

from benchmarks.faults.fault import Fault, after, around
from benchmarks.stacks.cases import FACTORY
from benchmarks.stacks.wheels import LLAMAFACTORY, LLAMAFACTORY_STACK, PEFT, TRANSFORMERS

_PLUGIN, _COLLATOR = "llamafactory/data/mm_plugin.py", "llamafactory/data/collator.py"
_LLAVA = "transformers/models/llava/modeling_llava.py"
_QWEN = "transformers/models/qwen3_vl/modeling_qwen3_vl.py"
_TOWER_TOO = {"args": {"freeze_vision_tower": False}}


def _fault(name, check, says, wheel, edits, model, depth="standard", **keys):
    case = {"model": f"tiny:{model}", "same-as": "none"} | (FACTORY if wheel == LLAMAFACTORY else {}) | keys
    environment = {"requirements": LLAMAFACTORY_STACK} if wheel == LLAMAFACTORY else None
    return Fault(name, check, wheel, edits, case, environment, only_at=depth, says=says)


def _in_collator(change):
    return {_COLLATOR: after("MultiModalDataCollatorForSeq2Seq.__call__", change)}


FAULTS = [
    _fault(
        "images-change-places-in-a-batch",
        "data.images",
        "without their own pixels",
        LLAMAFACTORY,
        _in_collator("result['pixel_values'] = result['pixel_values'].flip(0)"),
        "llava",
    ),
    _fault(
        "images-are-mirrored",
        "data.images",
        "without their own pixels",
        LLAMAFACTORY,
        {_PLUGIN: after("MMPluginMixin._preprocess_image", "result = result.transpose(0)")},
        "gemma3",
    ),
    _fault(
        "images-lose-their-detail",
        "data.images",
        "without their own pixels",
        LLAMAFACTORY,
        {_PLUGIN: after("MMPluginMixin._preprocess_image", "result = result.reduce(2).resize(result.size)")},
        "llava",
    ),
    _fault(
        "image-tokens-are-learnt",
        "data.images",
        "Image tokens are supervised",
        LLAMAFACTORY,
        _in_collator(
            "shown = result['input_ids'] * result['attention_mask'] == self.model.config.image_token_id\n"
            "result['labels'][shown] = self.model.config.image_token_id"
        ),
        "llava",
    ),
    _fault(
        "an-images-tokens-do-not-see-each-other",
        "data.images",
        "token types",
        LLAMAFACTORY,
        _in_collator("result['token_type_ids'] *= 0"),
        "gemma3",
    ),
    _fault(
        "the-tower-stays-frozen",
        "setup.effective",
        "absent from",
        LLAMAFACTORY,
        {
            "llamafactory/model/model_utils/visual.py": after(
                "get_forbidden_modules", "result.add('vision_tower')"
            )
        },
        "llava",
        "smoke",
        **_TOWER_TOO,
    ),
    _fault(
        "the-projector-passes-back-too-much",
        "grad.layers",
        "of the tower",
        LLAMAFACTORY,
        {
            "llamafactory/model/patcher.py": after(
                "patch_model",
                "self.model.multi_modal_projector.register_forward_hook(\n"
                "    lambda _module, _args, out: 1.2 * out - 0.2 * out.detach()\n"
                ")",
            )
        },
        "llava",
        "smoke",
        **_TOWER_TOO,
    ),
    _fault(
        "height-and-width-change-places",
        "data.images",
        "positions",
        TRANSFORMERS,
        {_QWEN: after("Qwen3VLModel.get_rope_index", "result = result[0][[0, 2, 1]], *result[1:]")},
        "qwen3_vl",
    ),
    _fault(
        "the-processor-takes-bgr",
        "data.images",
        "its settings describe",
        TRANSFORMERS,
        {
            "transformers/image_processing_backends.py": after(
                "PilBackend.normalize", "result = result[::-1].copy()"
            )
        },
        "qwen3_vl",
    ),
    _fault(
        "features-go-to-another-row",
        "model.images",
        "another row",
        TRANSFORMERS,
        {_LLAVA: after("LlavaMultiModalProjector.forward", "result = result.flip(0)")},
        "llava",
        "smoke",
    ),
    _fault(
        "the-tower-is-cut-off",
        "grad.coverage",
        "vision_tower",
        TRANSFORMERS,
        {_LLAVA: around("LlavaMultiModalProjector.forward", "return original(self, args[1].detach())")},
        "llava",
    ),
    _fault(
        "the-adapter-is-halved-on-patches",
        "model.layers",
        "of the tower",
        PEFT,
        {
            "peft/tuners/lora/layer.py": after(
                "Linear.forward",
                "if args[1].dim() == 2:\n    result = (result + self.base_layer(args[1])) / 2",
            )
        },
        "qwen3_vl",
        "smoke",
        ranks=2,
    ),
    Fault(
        "transformers-5.27.1-resumes-no-weight-of-llava",
        "resume.state",
        TRANSFORMERS,
        case={"model": "tiny:llava", "trains": "all", "same-as": "none", "args": {"learning_rate": 1e-4}},
        only_at="full",
        control={"model": "tiny:qwen3_vl"},
    ),
]
