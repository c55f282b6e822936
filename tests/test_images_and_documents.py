"""What is planned for images and for pretraining, and what the judge makes of their facts."""

import pytest

from acceptance.errors import UsageError
from acceptance.planning import families
from acceptance.probe.marks import IMAGE
from acceptance.recipes import expect
from benchmarks.stacks import cases, rows
from tests.test_data import planned

LLAVA = {"model": "tiny:llava"}


def test_built_in_rows_have_one_image_several_or_none_and_each_image_once(tmp_path):
    case = planned(tmp_path, **LLAVA)
    images = [row.get("images", []) for row in case.rows]
    assert {len(own) for own in images} == {0, 1, 3}
    assert len({image for own in images for image in own}) == sum(map(len, images))
    assert [str(row["messages"]).count(IMAGE) for row in case.rows] == list(map(len, images))


@pytest.mark.parametrize(
    ("keys", "has_images"),
    [
        (LLAVA, True),
        ({"model": "tiny:qwen3-vl+pad-is-end"}, True),
        (LLAVA | cases.FACTORY | {"objective": "dpo"}, True),
        (LLAVA | cases.FACTORY | {"args": {"template": "default"}}, False),
        (LLAVA | cases.FACTORY | {"objective": "kto"}, False),
        (LLAVA | cases.with_trainer(), False),
        (LLAVA | cases.with_trainer(offers=["model", "data", "images"]), True),
        ({"model": "org/name"}, False),
        ({"model": "org/name", "data": "builtin:images"}, True),
    ],
    ids=range(9),
)
def test_who_gets_images(tmp_path, keys, has_images):
    assert planned(tmp_path, **keys).settings.has_images == has_images


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": "builtin:images"}, "tiny:llama takes none"),
        (LLAVA | cases.with_trainer(data=rows.with_images()), "Add 'images' to 'offers'"),
        (
            LLAVA | cases.FACTORY | {"data": rows.with_images(), "args": {"template": "qwen"}},
            "template to llava",
        ),
        (cases.FACTORY | {"data": "builtin:text"}, "only in stage pt"),
        (cases.FACTORY | {"data": "builtin:text", "objective": "dpo"}, "has no answers"),
        (
            cases.FACTORY | {"model": "tiny:qwen3_vl", "environment": {"requirements": ["torch==2.9.1"]}},
            "on torch 2.9",
        ),
    ],
    ids=range(6),
)
def test_what_could_not_train_is_refused(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        planned(tmp_path, **keys)


def test_a_changed_image_changes_the_settings(tmp_path):
    data = rows.with_images()
    changed = [data[0] | {"images": data[0]["images"][::-1]}, *data[1:]]
    assert planned(tmp_path, **LLAVA, data=data).settings != planned(tmp_path, **LLAVA, data=changed).settings


def test_the_tower_is_frozen_under_llamafactory_alone(tmp_path):
    def parts(**keys):
        return expect(planned(tmp_path, **LLAVA, **keys).settings).image_parts

    assert parts() == {"image-tower": True, "projector": True}
    assert parts(**cases.FACTORY) == {"image-tower": False, "projector": False}
    assert parts(**cases.FACTORY, args={"freeze_vision_tower": False})["image-tower"]


@pytest.mark.parametrize(("taken", "unused"), [(-2, [3]), (-1, []), (2, [2, 3]), ([1, -3], [2, 3])])
def test_only_layers_after_the_one_whose_features_are_taken_are_excused(taken, unused):
    config = {"vision_feature_layer": taken, "vision_config": {"num_hidden_layers": 4}}
    layers = [name for name in families.unreached_by_images(config) if "layers" in name]
    assert layers == [f"encoder.layers.{number}" for number in unused]


def test_pretraining_gets_documents_for_three_steps_some_longer_than_a_sequence(tmp_path):
    sizes = [len(row["text"]) for row in planned(tmp_path, **cases.FACTORY, args={"stage": "pt"}).rows]
    assert (sum(sizes) >= 10 * 2048, max(sizes) > 2 * 2048, min(sizes) < 100) == (True, True, True)
