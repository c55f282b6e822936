"""Data files as people, spreadsheets and pandas save them."""

import io
import json

import pyarrow.parquet
import pytest
from PIL import Image

from acceptance.errors import UsageError
from acceptance.planning.data_file import DataFiles, Form
from acceptance.planning.pictures import as_url


def exchange(prompt, answer):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}


def data_of(folder, name, content):
    text = content if isinstance(content, str) else json.dumps(content)
    (folder / name).write_text(text)
    return DataFiles().read(folder / name, Form())


CLEAN = [exchange("Translate\nGood day", "Guten Tag"), exchange("Name a fruit", "Figs, I think")]
BODY = 'Translate,Good day,Guten Tag\nName a fruit,,"Figs, I think"\n'


@pytest.mark.parametrize(
    "text",
    [
        "instruction;input;output\nTranslate;Good day;Guten Tag\nName a fruit;;Figs, I think\n",
        "instruction|input|output\nTranslate|Good day|Guten Tag\nName a fruit||Figs, I think\n",
        "instruction\tinput\toutput\nTranslate\tGood day\tGuten Tag\nName a fruit\t\tFigs, I think\n",
        f"My rows, as of May\n\ninstruction,input,output\n{BODY}",
        f"Text,,\n,,\ninstruction,input,output\n{BODY},,\n",
        f"sep=,\ninstruction,input,output\n{BODY}",
        f"instruction,Input,OUTPUT \n{BODY}",
        f"instruction,input,output,,\n{BODY}instruction,input,output,,\n",
        'instruction, input, output\nTranslate, Good day, Guten Tag\n"Name a fruit", , "Figs, I think"\n',
        'instruction,input,output\nTranslate,Good day,Guten Tag\nName a fruit,, "Figs, I think"\n',
        ',instruction,input,output\n0,Translate,Good day,Guten Tag\n1,Name a fruit,,"Figs, I think"\n',
    ],
    ids=range(11),
)
def test_a_table_reads_as_the_clean_one_does(tmp_path, text):
    data = data_of(tmp_path, "a.csv", text)
    assert (data.rows, data.left_out) == (CLEAN, ())


def test_a_space_that_opens_a_cell_is_text_where_the_file_has_no_such_habit(tmp_path):
    assert data_of(tmp_path, "a.csv", "prompt,completion\nHello, world\n").rows == [
        exchange("Hello", " world")
    ]


def test_a_quoted_cell_may_hold_indented_lines(tmp_path):
    text = 'prompt\tcompletion\nLoop\t"while 1:\n\tpass"\n'
    assert data_of(tmp_path, "a.tsv", text).rows == [exchange("Loop", "while 1:\n\tpass")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "instruction,output,Output\na,b,c\n", "line 1: two columns are named 'output'"),
        (
            "a.jsonl",
            '{"prompt": "a", "completion": "b", "completion": "c"}',
            "two keys are named 'completion'",
        ),
        (
            "a.jsonl",
            '{"prompt": "a", "completion": "b", "Completion": "c"}',
            "two keys are named 'completion'",
        ),
        ("a.tsv", 'prompt\toutput\nQuote\t"Or not\nHeight\tSix feet 2"\nLast\tok\n', "line 2: a quote opens"),
        ("a.tsv", 'prompt\toutput\nQuote\t"Hi" he said\n', "line 2: a quote is out of place"),
        (
            "a.csv",
            'instruction, input, output\n"A fruit", "Figs, I think"\n',
            "has 'instruction', 'input'\\.",
        ),
        ("a.csv", "messages\n\"[{'role': 'user', 'content': 'a'}\n {'role': 'gpt'}]\"\n", "a printed array"),
        ("a.jsonl", '{"ask": "What is it?", "chosen": "It is a", "rejected": "It is b"}', "'ask' may be one"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "Loss_Mask": [1]}', "'loss_mask' bears on training"),
    ],
    ids=range(9),
)
def test_what_could_be_read_in_two_ways_is_refused_with_its_cause(tmp_path, name, text, message):
    with pytest.raises(UsageError, match=message):
        data_of(tmp_path, name, text)


def test_messages_that_pandas_printed_are_messages(tmp_path):
    prompt, answer = exchange("It's me", "Hello")["messages"]
    cells = ",".join('"' + repr([turn]).replace('"', '""') + '"' for turn in (prompt, answer))
    assert data_of(tmp_path, "a.csv", f"prompt,completion\n{cells}\n").rows == [exchange("It's me", "Hello")]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Hi", "answer": "Hello"},
        {"Query": "Hi", "Response": "Hello"},
        {"input": "Hi", "output": "Hello"},
        {"prompt": "Hi", "response": "Hello"},
        exchange([{"type": "text", "text": "H"}, {"type": "text", "text": "i"}], [{"text": "Hello"}]),
        {"Messages": [{"Role": "User", "Content": "Hi"}, {"Role": "Assistant", "Content": "Hello"}]},
        exchange("Hi", "Hello") | {"prompt": "Hi", "prompt_id": "f3"},
    ],
    ids=range(7),
)
def test_other_names_and_content_in_parts_give_the_same_row(tmp_path, row):
    data = data_of(tmp_path, "a.jsonl", row)
    assert (data.rows, data.left_out) == ([exchange("Hi", "Hello")], ())


@pytest.mark.parametrize("key", ["question", "input", "Prompt"])
def test_a_pairs_question_is_its_prompt(tmp_path, key):
    row = {"system": "Be brief", key: "Which fruit?", "chosen": "It is a fig.", "rejected": "It is a nut."}
    (pair,) = data_of(tmp_path, "a.jsonl", row).rows
    assert [turn["content"] for turn in pair["prompt"] + pair["chosen"]] == [
        "Be brief",
        "Which fruit?",
        "It is a fig.",
    ]


def test_a_column_that_python_cannot_hold_matters_only_if_it_is_used(tmp_path):
    moment = pyarrow.array([1], pyarrow.timestamp("ns"))
    table = pyarrow.table({"prompt": ["Hi"], "completion": ["Hello"], "seen": moment})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    data = DataFiles().read(tmp_path / "a.parquet", Form())
    assert (data.rows, data.left_out) == ([exchange("Hi", "Hello")], ("seen",))
    pyarrow.parquet.write_table(
        table.rename_columns(["prompt", "seen", "completion"]), tmp_path / "a.parquet"
    )
    with pytest.raises(UsageError, match="row 1: 'completion' must be text"):
        DataFiles().read(tmp_path / "a.parquet", Form())


def test_plan_names_each_column_that_training_never_sees(cli, tmp_path):
    row = exchange("Hi", "Hello") | {"id": 3, "rationale": "To greet", "output": "Good day", "score": 0.5}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (tmp_path / "acceptance.yml").write_text("cases: {a: {model: 'tiny:llama', data: a.jsonl}}")
    assert "a.jsonl: training never sees the column(s) 'rationale', 'output', 'score'." in cli("plan").text


def png(colour):
    Image.new("RGB", (4, 4), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


RED, BLUE = png("red"), png("blue")
WITH_IMAGES = exchange("<image><image>Which?", "Both") | {"images": [as_url(RED), as_url(BLUE)]}
ASKS = {"type": "text", "text": "Which?"}


@pytest.mark.parametrize(
    "row",
    [
        WITH_IMAGES,
        exchange("Which?", "Both") | {"images": ["red.png", "blue.png"]},
        exchange([{"type": "image"}, {"type": "image"}, ASKS], "Both") | {"images": ["red.png", "blue.png"]},
        exchange(
            [
                {"type": "image", "image": "red.png"},
                {"type": "image_url", "image_url": {"url": as_url(BLUE)}},
                ASKS,
            ],
            "Both",
        ),
    ],
    ids=range(4),
)
def test_each_way_to_name_images_gives_the_same_row(tmp_path, row):
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "blue.png").write_bytes(BLUE)
    assert data_of(tmp_path, "a.jsonl", row).rows == [WITH_IMAGES]


def test_images_within_a_parquet_file_are_read(tmp_path):
    row = exchange("Which?", "Both") | {"images": [{"bytes": one, "path": None} for one in (RED, BLUE)]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert DataFiles().read(tmp_path / "a.parquet", Form()).rows == [WITH_IMAGES]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (exchange("a", "b") | {"image": "gone.png"}, "image 1 cannot be read: there is no file"),
        (exchange("a", "b") | {"image": "cut.png"}, "not a whole image"),
        (exchange("a", "b") | {"image": "https://example.invalid/a.png"}, "no network"),
        (exchange("<image><image>", "b") | {"image": as_url(RED)}, "2 <image> mark.*1 image"),
        (exchange("a", "<image>") | {"image": as_url(RED)}, "only in a turn of the user"),
        ({"text": "a", "images": [as_url(RED)]}, "'images' bears on training"),
        (exchange([{"type": "video", "video": "a.mp4"}], "b"), "the kind 'video'"),
        (exchange("a", "b") | {"audios": ["a.wav"]}, "'audios'.*audio and video are not supported"),
    ],
    ids=range(8),
)
def test_media_that_cannot_be_used_are_refused_by_name(tmp_path, row, message):
    (tmp_path / "cut.png").write_bytes(RED[:40])
    with pytest.raises(UsageError, match=message):
        data_of(tmp_path, "a.jsonl", row)
