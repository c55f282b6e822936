"""The layer reference, on real models with real adapters: silent when they are right, and exact when not."""

import pytest
import torch
from transformers import BitsAndBytesConfig

from benchmarks.stacks import quantised_model
from tests.probe.harness import built, declined, family, layers_of, load, tiny, wrong

DTYPES = [torch.float32, torch.bfloat16]
ERRORS = {
    "model.layers": lambda x: x + 0.2 * x.detach(),
    "grad.layers": lambda x: 1.2 * x - 0.2 * x.detach(),
}


def spoil(module, error):
    def hook(_module, _args, output):
        return (error(output[0]), *output[1:]) if isinstance(output, tuple) else error(output)

    module.register_forward_hook(hook)


def layer(model, index):
    return model.base_model.model.model.layers[index]


def assert_right(layers):
    assert (wrong(layers), declined(layers), layers.disorder) == (set(), {}, None)
    assert all(part.forward and part.backward for part in layers.parts[1:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3-moe", "gpt2"])
def test_the_formulas_agree_with_a_healthy_model(tmp_path, name, dtype):
    folder = tiny(name, tmp_path / "model")
    layers = layers_of(load(folder, dtype, lora_dropout=0.1 * (name == "llama")), folder, tmp_path)
    assert layers.source == "formulas"
    assert_right(layers)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["deepseek_v3", "mixtral", "gemma2", "gpt_oss", "phi3", "electra"])
def test_other_families_agree_with_their_own_code(tmp_path, kind, dtype):
    folder = family(kind, tmp_path / "model")
    layers = layers_of(load(folder, dtype), folder, tmp_path)
    assert layers.source == "model code"
    assert_right(layers)


@pytest.mark.parametrize(
    "lora",
    [
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"init_lora_weights": "pissa"},
        {"lora_bias": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
        {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
        {"trainable_token_indices": [3, 5]},
    ],
    ids=str,
)
def test_variants_of_lora(tmp_path, lora):
    folder = tiny("qwen2", tmp_path / "model")
    model = load(folder, **lora)
    healthy = layers_of(model, folder, tmp_path / "healthy")
    assert wrong(healthy) == set()
    assert not {"layers.0", "layers.1"} & declined(healthy).keys()


@pytest.mark.parametrize(("start", "alpha"), [("olora", 128), ("olora", 16), ("pissa", 16)])
def test_a_rewritten_base_and_its_adapter_cancel_in_bf16_and_that_is_noise(tmp_path, start, alpha):
    folder = tiny("llama", tmp_path / "model")
    model = load(folder, init_lora_weights=start, r=8, lora_alpha=alpha)
    assert_right(layers_of(model, folder, tmp_path / "healthy", autocast=torch.bfloat16))
    spoil(layer(model, 1).mlp, ERRORS["model.layers"])
    found = wrong(layers_of(model, folder, tmp_path / "spoilt", autocast=torch.bfloat16))
    assert ("model.layers", "layers.1", "mlp") in found


@pytest.mark.parametrize("targets", ["all-linear", ["embed_tokens", "lm_head", "q_proj"]], ids=str)
def test_tensors_that_also_feed_each_layer_are_not_judged_by_the_ends_alone(tmp_path, targets):
    (folder := tmp_path / "model").mkdir()
    built("gemma4_text", folder)
    model = load(folder, target_modules=targets)
    assert wrong(layers_of(model, folder, tmp_path / "healthy")) == set()
    spoil(model.get_output_embeddings(), ERRORS["grad.layers"])
    assert ("grad.layers", "the head", "") in wrong(layers_of(model, folder, tmp_path / "spoilt"))


@pytest.mark.parametrize("targets", ["all-linear", ["embed_tokens", "lm_head", "q_proj.linear"]], ids=str)
def test_an_embedding_may_have_more_rows_than_the_head(tmp_path, targets):
    (folder := tmp_path / "model").mkdir()
    built("moshi", folder)
    model = load(folder, target_modules=targets)
    assert_right(layers_of(model, folder, tmp_path / "healthy"))
    spoil(model.get_output_embeddings(), ERRORS["grad.layers"])
    assert ("grad.layers", "the head", "") in wrong(layers_of(model, folder, tmp_path / "spoilt"))


def test_lora_on_fused_experts_under_autocast_and_checkpointing(tmp_path):
    folder = tiny("qwen3-moe", tmp_path / "model")
    model = load(
        folder, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj", "gate.weight"]
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layers = layers_of(model, folder, tmp_path, autocast=torch.bfloat16)
    assert_right(layers)
    assert any("experts" in deviation.module for deviation in layers.parts[1].backward)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("check", ERRORS)
@pytest.mark.parametrize("module", ["mlp", "self_attn", "post_attention_layernorm"])
@pytest.mark.parametrize(("kind", "index"), [("llama", 0), ("qwen3_moe", 2), ("deepseek_v3", 3)])
def test_a_fifth_too_much_is_found_in_its_module_alone(tmp_path, kind, index, module, check, dtype):
    folder = family(kind, tmp_path / "model")
    model = load(folder, dtype)
    spoil(getattr(layer(model, index), module), ERRORS[check])
    found = wrong(layers_of(model, folder, tmp_path))
    assert (check, f"layers.{index}", module) in found
    assert {(one, part) for one, part, _ in found} == {(check, f"layers.{index}")}


@pytest.mark.parametrize("check", ERRORS)
def test_an_error_in_a_whole_layer_or_in_the_head(tmp_path, check):
    folder = tiny("llama", tmp_path / "model")
    model = load(folder, torch.bfloat16)
    forward = layer(model, 0).forward
    layer(model, 0).forward = lambda *args, **kwargs: ERRORS[check](forward(*args, **kwargs))
    spoil(model.get_output_embeddings(), ERRORS[check])
    found = wrong(layers_of(model, folder, tmp_path))
    assert {(one, part) for one, part, _ in found} == {(check, "layers.0"), (check, "the head")}


@pytest.mark.parametrize("check", ERRORS)
@pytest.mark.parametrize("index", [0, 2])
def test_an_error_on_the_way_to_the_next_layer_sampled_or_not(tmp_path, monkeypatch, check, index):
    folder = family("llama", tmp_path / "model", num_hidden_layers=9)
    model = load(folder, torch.bfloat16)
    faulty = layer(model, index)
    call = type(faulty).__call__
    monkeypatch.setattr(
        type(faulty),
        "__call__",
        lambda self, *args, **kwargs: (ERRORS[check] if self is faulty else torch.clone)(
            call(self, *args, **kwargs)
        ),
    )
    assert wrong(layers_of(model, folder, tmp_path)) == {
        (check, "the links", f"layers.{index} and layers.{index + 1}")
    }


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("cut", ["loop", "list"])
def test_a_layer_that_is_left_out(tmp_path, kind, cut):
    folder = family(kind, tmp_path / "model")
    model = load(folder)
    body = model.base_model.model.model
    if cut == "loop":
        body.config.num_hidden_layers = 3
    else:
        del body.layers[3]
    assert (
        layers_of(model, folder, tmp_path).disorder
        == "the trainer runs no further layer where the model runs layers.3"
    )


@pytest.mark.parametrize("forgets_bias", [False, True])
def test_a_router_is_followed_through_rounding_and_no_further(tmp_path, forgets_bias):
    sizes = {
        "n_routed_experts": 256,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 8,
        "num_hidden_layers": 2,
    }
    folder = family("deepseek_v3", tmp_path / "model", bias=0.02, **sizes)
    model = load(folder, torch.bfloat16, target_modules=["o_proj"])
    if forgets_bias:
        layer(model, 1).mlp.gate.e_score_correction_bias.zero_()
    found = wrong(layers_of(model, folder, tmp_path, autocast=torch.bfloat16))
    assert ("model.layers", "layers.1", "mlp") in found if forgets_bias else found == set()


def test_a_deep_model_is_sampled_with_one_layer_of_each_kind(tmp_path):
    folder = family("qwen3_moe", tmp_path / "model", num_hidden_layers=11, mlp_only_layers=[3])
    layers = layers_of(load(folder), folder, tmp_path)
    assert [part.name for part in layers.parts[1:-2]] == ["layers.0", "layers.3", "layers.5", "layers.10"]
    assert_right(layers)


def test_the_model_is_left_as_it_was_trained(tmp_path):
    folder = tiny("gpt2", tmp_path / "model")
    model = load(folder, lora_dropout=0.1)
    layers_of(model, folder, tmp_path)
    b = [tensor for name, tensor in model.named_parameters() if "lora_B" in name]
    assert 0 < max(float(tensor.abs().max()) for tensor in b) < 1.01e-3
    assert 0.1 in {module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)}


@pytest.mark.parametrize(
    "bits",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_compute_dtype": torch.bfloat16},
        {"load_in_8bit": True},
    ],
    ids=["nf4", "fp4", "int8"],
)
@pytest.mark.parametrize("check", [None, *ERRORS])
def test_a_base_that_bitsandbytes_quantised(tmp_path, bits, check):
    folder = tiny("llama", tmp_path / "model")
    model = load(folder, options={"quantization_config": BitsAndBytesConfig(**bits)})
    if check:
        spoil(layer(model, 1).mlp, ERRORS[check])
    layers = layers_of(model, folder, tmp_path)
    assert declined(layers) == {}
    assert {(one, part) for one, part, _ in wrong(layers)} == ({(check, "layers.1")} if check else set())


def test_a_base_stored_in_fp8(tmp_path):
    folder = tmp_path / "model"
    quantised_model.build(folder, "fp8")
    model = load(folder, torch.bfloat16)
    assert_right(layers_of(model, folder, tmp_path / "healthy"))
    experts = layer(model, 2).mlp.experts
    weight = next(p for name, p in experts.named_parameters() if name.endswith("down_proj"))
    weight.data = weight.data.flip(0)
    assert ("model.layers", "layers.2", "mlp") in wrong(layers_of(model, folder, tmp_path / "reversed"))


def test_what_cannot_be_rebuilt_says_why(tmp_path):
    folder = family("dory", tmp_path / "model")
    layers = layers_of(load(folder), folder, tmp_path)
    assert (wrong(layers), set(declined(layers).values())) == (
        set(),
        {"the model runs a layer more than once"},
    )
