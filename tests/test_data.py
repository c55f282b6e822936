import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from acceptance.errors import UsageError
from acceptance.planning.builtin_data import row_count, training_rows
from acceptance.planning.cases import plan_case
from acceptance.planning.config_file import load_config
from acceptance.planning.data_file import DataFiles, Form, as_json_lines
from acceptance.planning.table_file import table_rows
from benchmarks.stacks import cases
from benchmarks.stacks.rows import SPECIAL_TEXT, TEXT, TOOLS, WEIGHTED

ALPACA = {"instruction": "Add", "input": "1 und 2 ü", "output": "3"}
CHAT = {"messages": [{"role": "user", "content": "Add\n1 und 2 ü"}, {"role": "assistant", "content": "3"}]}
SHAREGPT = {"conversations": [{"from": "human", "value": "Add\n1 und 2 ü"}, {"from": "gpt", "value": "3"}]}
LINE = json.dumps(ALPACA, ensure_ascii=False)


def read_rows(path):
    return DataFiles().read(path, Form()).rows


def rows_of(tmp_path, text):
    (tmp_path / "data").write_bytes(text.encode())
    return read_rows(tmp_path / "data")


@pytest.mark.parametrize(
    "text",
    [
        f"{LINE}\n{json.dumps(CHAT)}",
        f"\ufeff{LINE}\r\n\r\n  \r\n{LINE}\r\n",
        f"{LINE}\r{LINE}\r",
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
        (f'[\n{LINE},\n{{"instruction": "a", "output": 3}}\n]', "row 2: 'output' must be text"),
        (json.dumps(ALPACA, indent=1), "line 1: this is not JSON"),
        (f'[\n{LINE},\n{{"instruction": }}\n]', "line 3: this is not JSON"),
        ('{"instruction": "a", "output": " "}', "line 1: the answer is empty"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "end with the assistant"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "the role 'robot'"),
        ("7", "must be a JSON object"),
        ("\n", "has no rows"),
        ("[]", "has no rows"),
        (f"{LINE}\n" * 10_001, "more than 10,000 rows"),
    ],
    ids=range(12),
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
    rows = training_rows(row_count(batch, accumulation))
    lengths = [len(row["messages"][1]["content"]) for row in rows]
    assert len({row["messages"][0]["content"] for row in rows}) == count
    assert max(lengths) > 10 * min(lengths)
    assert -(-count // batch) % accumulation == 1


def saved(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    if ".json" in path.name:
        text = "".join(json.dumps(row) + "\n" for row in rows)
    else:
        writer = csv.DictWriter(
            file := io.StringIO(), rows[0], dialect="excel-tab" if "tsv" in path.name else "excel"
        )
        writer.writeheader()
        writer.writerows(
            {k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows
        )
        text = "\ufeff" + file.getvalue()
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize("name", ["a.csv", "A.CSV", "a.tsv", "a.csv.gz", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("rows", [[ALPACA], [CHAT], WEIGHTED, TOOLS, TEXT, SPECIAL_TEXT], ids=range(6))
def test_every_kind_of_file_gives_the_same_rows(tmp_path, name, rows):
    assert read_rows(saved(tmp_path / name, rows)) == read_rows(saved(tmp_path / "plain.jsonl", rows))


def test_blank_lines_of_a_table_are_no_rows(tmp_path):
    (tmp_path / "blank.csv").write_text("instruction,output\n\n  \na,b\n , \n")
    (tmp_path / "clean.csv").write_text("instruction,output\na,b\n")
    assert read_rows(tmp_path / "blank.csv") == read_rows(tmp_path / "clean.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"src,tgt\na,b\n", "line 2: a row needs.*'src', 'tgt'"),
        ("a.csv", b"instruction,output\na,b\na,b,c\n", "line 3: it has more cells"),
        ("a.csv", b'instruction,output\n"a,b\n', "unexpected end of data"),
        ("a.csv", "instruction,output\nü,b\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.jsonl.gz", LINE.encode(), "Not a gzipped file"),
        ("a.jsonl.gz", gzip.compress(LINE.encode())[:-9], "ended before"),
        ("a.jsonl.gz", gzip.compress(b" " * 2**26), "above the limit"),
        ("a.parquet", LINE.encode(), "as Parquet"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_told_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_rows(tmp_path / name)


def test_sharegpts_system_weight_and_tools_are_kept(tmp_path):
    weighted, tools = read_rows(saved(tmp_path / "a.jsonl", [WEIGHTED[0], TOOLS[0]]))
    assert [(one["role"], one.get("weight")) for one in weighted["messages"]][:3] == [
        ("system", None),
        ("user", None),
        ("assistant", 0),
    ]
    assert [one["role"] for one in tools["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert tools["messages"][1]["tool_calls"][0]["function"] == {
        "name": "weather",
        "arguments": {"at": "Town-0"},
    }
    assert tools["tools"][0]["function"]["name"] == "weather"
    assert rows_of(tmp_path, as_json_lines([weighted, tools])) == [weighted, tools]


def test_the_answers_within_a_prompt_are_not_learnt(tmp_path):
    prompt, answer = CHAT["messages"]
    (row,) = rows_of(tmp_path, json.dumps({"prompt": [prompt, answer, prompt], "completion": [answer]}))
    assert row["messages"] == [prompt, answer | {"weight": 0}, prompt, answer]


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (ALPACA | {"videos": ["a.mp4"]}, "videos"),
        (ALPACA | {"weight": 2}, "weight"),
        ({"prompt": "a", "completion": "b", "label": False}, "label"),
        ({"text": "a", "system": "b"}, "system"),
        ({"messages": [CHAT["messages"][0], CHAT["messages"][1] | {"weight": 0.5}]}, "weight"),
        ({"messages": [CHAT["messages"][0], CHAT["messages"][1] | {"loss": False}]}, "loss"),
    ],
)
def test_a_key_that_bears_on_training_is_refused_by_name(tmp_path, row, key):
    with pytest.raises(UsageError, match=f"line 1: '{key}'"):
        rows_of(tmp_path, json.dumps(row))


def test_other_keys_and_empty_ones_change_nothing(tmp_path):
    assert rows_of(tmp_path, json.dumps(ALPACA | {"id": 7, "images": [], "tools": "", "system": None})) == [
        CHAT
    ]


def planned(folder, **keys):
    config = load_config(cases.write_config(folder, {}, {"a": keys}))
    return plan_case("a", config.config.cases["a"], config)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (cases.FACTORY | {"data": WEIGHTED}, "row 1: LLaMA-Factory would ignore 'weight'"),
        (cases.FACTORY | {"data": TEXT}, "only in stage pt"),
        ({"data": WEIGHTED, "supervise": "all"}, "'supervise' is all"),
        (cases.FACTORY | {"supervise": "answers", "args": {"train_on_prompt": True}}, "contradicts"),
    ],
)
def test_what_the_trainer_would_ignore_is_refused(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        planned(tmp_path, **keys)


def test_a_script_gets_richer_rows_only_if_it_offers_to_take_them(tmp_path):
    def shapes(**keys):
        rows = planned(tmp_path, **keys).rows
        return {len(row["messages"]) for row in rows}, json.dumps(rows, ensure_ascii=False).isascii()

    assert shapes(**cases.FSDP2) == ({2}, True)
    assert shapes(**cases.with_trainer()) == shapes() == shapes(**cases.FACTORY) == ({2, 3, 4}, False)


def test_a_small_table_leaves_other_csv_readers_their_limit():
    assert list(table_rows(Path("rows.csv"), "text\na\n", ",")) == [("line 2", {"text": "a"})]
    assert next(csv.reader(["x" * 1000])) == ["x" * 1000]
