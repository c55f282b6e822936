"""Image-text models, through the trainer recipe."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from acceptance.planning import builtin_data, families
from acceptance.planning.builtin_images import with_images
from acceptance.planning.data_file import as_json_lines
from acceptance.planning.pictures import with_images_written
from acceptance.probe.recipes.image_batches import ImageBatches
from acceptance.probe.reference.pixels import pixels_of
from acceptance.probe.subject.images import load_processor, noise_image
from tests.probe.harness import built, declined, wrong
from tests.probe.rank import Case
from tests.probe.test_analyses import after


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in ("llava", "qwen3_vl"):
        assert built(kind, folder / kind) == {}
    return folder


def case_of(kind, models, folder, **keys):
    keys |= {"has-images": True, "args": {"max_steps": 2}}
    case = Case(folder, kind, lambda target: shutil.copytree(models / kind, target), **keys)
    rows = with_images(builtin_data.training_rows(10))
    Path(case.job.data).write_text(
        as_json_lines([with_images_written(row, folder / "images") for row in rows])
    )
    unreached = families.unreached_by_images(json.loads((models / kind / "config.json").read_text()))
    return lambda phase="train", **more: case.launch(phase, has_images=True, unreached=unreached, **more)


def findings(facts):
    return {kind for kind, names in facts.images.found.items() if names.count}


@pytest.mark.parametrize("kind", ["llava", "qwen3_vl"])
def test_a_healthy_run_has_its_pixels_and_trains_its_tower(models, tmp_path, kind):
    launch = case_of(kind, models, tmp_path)
    facts = launch()
    assert (facts.errors, findings(facts), facts.images.has_formula) == ({}, set(), True)
    assert facts.images.rows >= 5
    assert facts.image_reach.other == 0 < facts.image_reach.own
    assert facts.coverage.no_gradient.tensors.count == facts.coverage.unreached == 0
    assert any("vis" in name for layers in facts.setup.placement.adapted for name in layers.modules)
    layers = launch("layers").layers
    assert {"layer 0 of the tower", "the projector"} <= {part.name for part in layers.parts if part.backward}
    assert (wrong(layers), declined(layers)) == (set(), {})
    assert launch("reload").reload.reload_error < 1e-4


def _scrambled(batch):
    batch["pixel_values"] = batch["pixel_values"].flip(0)


def _learnt(batch):
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"] > 0, -100)


def _in_one_axis(batch):
    batch["position_ids"] = torch.arange(batch["input_ids"].shape[1]).expand(3, len(batch["input_ids"]), -1)


@pytest.mark.parametrize(
    ("change", "finding"),
    [(_scrambled, "other_pixels"), (_learnt, "supervised"), (_in_one_axis, "misplaced")],
)
def test_a_collators_fault_is_found(models, tmp_path, monkeypatch, change, finding):
    after(monkeypatch, ImageBatches, "__call__", lambda batch, *_: change(batch) or batch)
    assert findings(case_of("qwen3_vl", models, tmp_path)(analyses=["images"])) == {finding}


def test_a_fault_in_the_tower_is_found_in_its_module(models, tmp_path, monkeypatch):
    launch = case_of("llava", models, tmp_path)
    with monkeypatch.context() as patch:
        after(patch, transformers.models.clip.modeling_clip.CLIPMLP, "forward", lambda out, *_: 1.05 * out)
        launch(analyses=["layers_recorded"])
    assert ("model.layers", "layer 0 of the tower", "mlp") in wrong(launch("layers").layers)


@pytest.mark.parametrize("kind", ["llava", "qwen3_vl"])
@pytest.mark.parametrize("size", [(20, 30), (64, 64), (301, 97), (50, 400)])
def test_the_formula_gives_the_processors_pixels(models, kind, size):
    processor, image = load_processor(str(models / kind), {}).image_processor, noise_image(size)
    due = processor(images=[image], return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(pixels_of([image], processor), due, atol=1e-5, rtol=0)
