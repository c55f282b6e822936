import pytest
from hypothesis import given
from hypothesis import strategies as st

from acceptance.redaction import Redactor, without_credentials
from acceptance.reporting.text import inert


def test_credentials_are_masked_wherever_they_turn_up():
    redact = Redactor(
        {"HF_TOKEN": "hf_abcdefgh", "PIP_INDEX_URL": "https://me:p%40ssword@host/simple", "HOME": "/home/me"}
    )
    text = "hf_abcdefgh p@ssword http://a:b@other/x?token=xyz&n=1 /home/me"
    assert redact(text) == "*** *** http://***@other/x?token=***&n=1 /home/me"


@pytest.mark.parametrize(
    ("value", "masked"),
    [
        ("https://me:it's@host/simple", "https://***@host/simple"),
        ("https://me:ab/cd+e=@host/simple", "https://***@host/simple"),
        ("git+https://host:8080/repo@main", "git+https://host:8080/repo@main"),
        (
            ["a.py", "--hub_token", "x", "--api-key=y", "--seed", "1"],
            ["a.py", "--hub_token", "***", "--api-key=***", "--seed", "1"],
        ),
        ({"PGPASSWORD": "x", "max_new_tokens": "8"}, {"PGPASSWORD": "***", "max_new_tokens": "8"}),
    ],
)
def test_settings_are_masked_by_their_place(value, masked):
    assert without_credentials(value) == masked


@given(
    st.lists(st.sampled_from(["::", ":", "##[", "#", "error", " ", "\n", "\r", "\x1b[2J", "\x1b", "\x07"]))
)
def test_no_text_becomes_a_workflow_command_or_a_terminal_escape(pieces):
    text = inert("".join(pieces))
    assert not any(word.startswith("::") for word in text.split())
    assert not any(dangerous in text for dangerous in ("##[", "\x1b", "\r", "\x07"))


def test_a_variable_set_in_a_command_is_masked_by_its_name():
    command = ["env", "API_KEY=s3cret-pass", "API_PORT=80", "server", "X==1"]
    assert without_credentials(command) == ["env", "API_KEY=***", "API_PORT=80", "server", "X==1"]
