"""Only the modules that describe a library or a family may name its classes, tensors and arguments."""

import ast
import re
from pathlib import Path

import grimp
import pytest

SOURCE = Path(__file__).parents[1] / "acceptance"
MAY_NAME_THEM = (
    "probe/subject/",
    "probe/trainers/",
    "probe/layouts/",
    "probe/recipes/",
    "probe/tiny/",
    "probe/reference/formulas.py",
    "probe/reference/models.py",
    "probe/reference/pixels.py",
    "probe/reference/quantised.py",
)
LIBRARIES = "transformers|peft|trl|llamafactory|deepspeed|lightning|litgpt|bitsandbytes|torchao|kt_kernel"
FAMILIES = "llama|qwen|gemma|mistral|mixtral|deepseek|gpt2|mamba|(?<![a-z])bert|(?<![a-z])t5"
OF_MODELS = (
    r"lora_[ABab]\b|lora_embedding|base_layer|modules_to_save|v_head|lm_head|embed_tokens|_proj\b|\.experts\b"
    r"|input_ids|attention_mask|position_ids|get_(in|out)put_embeddings|get_text_config|ds_(shape|tensor)"
    r"|Linear4bit|Conv1D|For(CausalLM|SequenceClassification)|moe_infer"
)
NAMES = re.compile(f"(?i:{LIBRARIES}|{FAMILIES})|{OF_MODELS}")
# The config's own offer, and the evidence's own field.
OURS = {"saves_peft"}


def names_in(source):
    """Yields those in code. A sentence, in a docstring or a message, may name what it likes."""
    tree = ast.parse(source)
    in_a_message = {
        id(part) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("acceptance")):
            continue
        for field in ("id", "attr", "arg", "name", "module", "value"):
            text = getattr(node, field, None)
            is_sentence = isinstance(text, str) and " " in (
                text if id(node) in in_a_message else text.strip()
            )
            if isinstance(text, str) and not is_sentence and text not in OURS and NAMES.search(text):
                yield f"{node.lineno}: {text}"


@pytest.mark.parametrize("package", ["probe", "checks"])
def test_no_other_module_names_them(package):
    paths = [
        path
        for path in (SOURCE / package).rglob("*.py")
        if not str(path.relative_to(SOURCE)).startswith(MAY_NAME_THEM)
    ]
    assert [f"{path.name}:{found}" for path in paths for found in names_in(path.read_text())] == []


@pytest.mark.parametrize(
    "code",
    [
        "import peft",
        "from transformers import Trainer",
        "layer.lora_A",
        "f(input_ids=x)",
        "'.lora_B.' in name",
    ],
)
def test_that_rule_can_fail(code):
    assert list(names_in(code))


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("acceptance", cache_dir=None)
    circles = [
        (module, imported)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if graph.chain_exists(imported, module)
    ]
    assert circles == []


def test_no_check_looks_at_the_evidences_format_number():
    paths = (SOURCE / "checks").glob("*.py")
    assert [
        path.name for path in paths if re.search(r"(run\.format|format\.number) *[<>=!]", path.read_text())
    ] == []
