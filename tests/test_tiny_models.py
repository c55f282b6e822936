"""The built-in tiny models fit the kernels that a case asks for."""

import json
import struct

import pytest

from acceptance.contracts.plan import Settings
from acceptance.planning.models import ModelSource, provide_model
from tests.conftest import read


def sizes_of(tmp_path, **keys):
    """The hidden size and an expert's inner size, on which the config and the weights must agree."""
    settings = Settings.model_validate({"model": "tiny:qwen3-moe", **keys})
    folder, _ = provide_model(ModelSource("tiny", "qwen3-moe"), settings, tmp_path, offline=True)
    config, weights = read(folder / "config.json"), (folder / "model.safetensors").read_bytes()
    (length,) = struct.unpack_from("<Q", weights)
    header = json.loads(weights[8 : 8 + length])
    sizes = header["model.layers.0.mlp.experts.0.down_proj.weight"]["shape"]
    assert sizes == [config["hidden_size"], config["moe_intermediate_size"]]
    return sizes


@pytest.mark.parametrize("keys", [{"recipe": "llamafactory"}, {"recipe": "script", "script": "train.py"}])
def test_under_kt_each_half_of_an_expert_is_whole_blocks_of_128(tmp_path, keys):
    hidden, inner = sizes_of(tmp_path, args={"use_kt": True}, **keys)
    assert (hidden % 128, inner // 2 % 128) == (0, 0)


def test_other_cases_keep_the_narrow_model(tmp_path):
    assert sizes_of(tmp_path, recipe="llamafactory", args={"use_kt": False}) == [64, 96]
