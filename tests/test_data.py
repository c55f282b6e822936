import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acceptance.errors import UsageError
from acceptance.planning.builtin_data import training_rows
from acceptance.planning.data_file import as_json_lines, read_rows

ALPACA = {"instruction": "Add", "input": "1 und 2 ü", "output": "3"}
CHAT = {"messages": [{"role": "user", "content": "Add\n1 und 2 ü"}, {"role": "assistant", "content": "3"}]}
SHAREGPT = {"conversations": [{"from": "human", "value": "Add\n1 und 2 ü"}, {"from": "gpt", "value": "3"}]}
LINE = json.dumps(ALPACA, ensure_ascii=False)


def rows_of(tmp_path, text):
    (tmp_path / "data").write_bytes(text.encode())
    return read_rows(tmp_path / "data")


@pytest.mark.parametrize(
    "text",
    [
        f"{LINE}\n{json.dumps(CHAT)}",
        f"\ufeff{LINE}\r\n\r\n  \r\n{LINE}\r\n",
        json.dumps([ALPACA, SHAREGPT], indent=2),
        "\ufeff" + json.dumps([CHAT, CHAT], indent=1).replace("\n", "\r\n"),
    ],
)
def test_every_form_gives_the_same_rows(tmp_path, text):
    assert rows_of(tmp_path, text) == [CHAT, CHAT]


def test_history_and_system_become_turns(tmp_path):
    (row,) = rows_of(tmp_path, json.dumps(ALPACA | {"system": "Be brief", "history": [["Hi", "Hello"]]}))
    assert [m["role"] for m in row["messages"]] == ["system", "user", "assistant", "user", "assistant"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'{LINE}\n\n{{"instruction": "a"\n{LINE}', "line 3: this is not JSON"),
        (f'{LINE}\n{{"instruction": "a"}}', "line 2: a row needs"),
        (f'[\n{LINE},\n{{"instruction": "a", "output": 3}}\n]', "line 3: 'output' must be text"),
        (f'[\n{LINE},\n{{"instruction": }}\n]', "line 3: this is not JSON"),
        ('{"instruction": "a", "output": " "}', "line 1: the answer is empty"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "end with the assistant"),
        ('{"messages": [{"role": "tool", "content": "a"}]}', "the role 'tool'"),
        ("7", "must be a JSON object"),
        ("\n", "has no rows"),
        ("[]", "has no rows"),
        (f"{LINE}\n" * 10_001, "more than 10,000 rows"),
    ],
    ids=range(11),
)
def test_a_bad_row_is_named_by_its_line(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        rows_of(tmp_path, text)


@given(st.lists(st.tuples(*[st.text(min_size=1).filter(str.strip)] * 2), min_size=1, max_size=4))
def test_any_text_survives_the_trip_to_a_job(tmp_path_factory, pairs):
    rows = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs
    ]
    assert rows_of(tmp_path_factory.mktemp("data"), as_json_lines(rows)) == rows


@pytest.mark.parametrize(("batch", "accumulation", "count"), [(2, 2, 10), (4, 2, 19), (6, 3, 41)])
def test_builtin_rows_are_distinct_uneven_and_ragged(batch, accumulation, count):
    rows = training_rows(batch, accumulation, unmasked=False)
    lengths = [len(row["messages"][1]["content"]) for row in rows]
    assert len({row["messages"][0]["content"] for row in rows}) == count
    assert max(lengths) > 10 * min(lengths)
    assert -(-count // batch) % accumulation == 1
