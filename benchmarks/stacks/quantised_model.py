"""python quantised_model.py FOLDER fp8|int4: puts a small quantised DeepSeek-V3 in a tiny model's place.

`fp8` is the form of DeepSeek's files, and `int4` that of Kimi's: compressed-tensors, for the experts alone.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 264,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 128,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "pad_token_id": 256,
    "bos_token_id": 257,
    "eos_token_id": 258,
}
_INT4 = {
    "type": "int",
    "num_bits": 4,
    "strategy": "group",
    "group_size": 32,
    "dynamic": False,
    "symmetric": True,
}
SETTINGS = {
    "fp8": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": [
            "lm_head",
            "re:.*self_attn.*",
            "re:.*shared_experts.*",
            r"re:.*mlp\.(gate|up|down)_proj.*",
        ],
    },
}
KIMI = {
    "model_type": "kimi_k25",
    "architectures": ["KimiK25ForConditionalGeneration"],
    "auto_map": {
        "AutoConfig": "kimi_shaped.KimiK25Config",
        "AutoModelForCausalLM": "kimi_shaped.KimiK25ForConditionalGeneration",
    },
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
}


def fp8(name, weight):
    if not re.search(r"_proj\w*\.weight", name):
        return {name: weight}
    blocks = weight.float().view(-1, 128, weight.shape[1] // 128, 128)
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
    codes = (blocks / scales).view(weight.shape).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}


def int4(name, weight):
    if ".experts." not in name:
        return {name: weight}
    groups = weight.float().unflatten(1, (-1, 32))
    scales = (groups.abs().amax(dim=2, keepdim=True) / 7).bfloat16()
    codes = ((groups / scales).round().clamp(-8, 7) + 8).flatten(1).to(torch.uint8)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    return {
        f"{name}_packed": packed,
        f"{name}_scale": scales[..., 0],
        f"{name}_shape": torch.tensor(weight.shape),
    }


def build(folder, form):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v3", **SIZES))
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 1 or "e_score" in name:
            tensor.normal_(0, 0.08)
    model.bfloat16().save_pretrained(folder)
    path, config = Path(folder, "model.safetensors"), Path(folder, "config.json")
    stored = [
        {"fp8": fp8, "int4": int4}[form](name, weight.clone()) for name, weight in load_file(path).items()
    ]
    settings, prefix = json.loads(config.read_text()) | {"quantization_config": SETTINGS[form]}, ""
    if form == "int4":
        shutil.copy(Path(__file__).with_name("kimi_shaped.py"), folder)
        settings, prefix = KIMI | {"text_config": settings}, "language_model."
    tensors = {prefix + name: tensor for own in stored for name, tensor in own.items()}
    save_file(tensors, path, {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, path.name)}
    Path(f"{path}.index.json").write_text(json.dumps(index))
    config.write_text(json.dumps(settings))


if __name__ == "__main__":
    build(*sys.argv[1:])
