import pytest
from hypothesis import given
from hypothesis import strategies as st

from traxel import UsageError
from traxel.secrets import redact, redact_text, reveal


def test_a_name_is_judged_by_its_words():
    secret = ["key", "api_key", "MyEnv.apiKey", "HF_TOKEN", "db_password", "secret_word", "X-Api-Key", "Authorization"]
    secret += ["api_key_prod", "secretkey", "PGPASSWORD", "api_tokens", "db_pass", "aws_access_key_id"]
    harmless = ["camera_key", "n_passes", "monkey", "n_tokens", "pad_token", "bits_per_token", "key_size", "token.x", 3]
    assert [name for name in secret + harmless if redact("front", name) != "front"] == secret


def test_under_a_vague_name_the_value_decides():
    plain, secret = ["rgb", "front_left", "obs/pixels", "Age", "<pad>", "</s>", "[CLS]"], ["sk-1f3", "aZq", "mysecret"]
    assert [value for value in plain + secret if redact(value, "my_key") != value] == secret
    assert [value for value in plain + secret if value not in redact_text(f"f(my_token={value!r})")] == secret


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("at sftp://ann:pa/s@s@host/run.", "at sftp://<hidden>@host/run."),
        ("https://t0ken@host/x?a=1&sig=abc&b=2", "https://<hidden>@host/x?a=1&sig=<hidden>&b=2"),
        ("make(api_key='a\\'b', n=3, token=2)", "make(api_key='<hidden>', n=3, token=2)"),
        ("{'auth': ('ann', 'pw'), 'g': 1.6}", "{'auth': '<hidden>', 'g': 1.6}"),
        ("host=db password=1234", "host=db password=<hidden>"),
        ("http://host:80/a@b sftp://ann@host/x", "http://host:80/a@b sftp://ann@host/x"),
    ],
)
def test_text(text, hidden):
    assert (redact_text(text), redact_text(hidden)) == (hidden, hidden)


@given(st.text("abcdefXYZ-_/+", min_size=9), st.lists(st.sampled_from(["a", "headers"]), max_size=4))
def test_a_secret_is_hidden_at_any_depth(secret, path):
    value = {"api_key": secret, "url": f"ftp://ann:{secret}@host", "g": 1.6}
    for name in path:
        value = {name: [value]}
    assert secret not in repr(redact(value)) + redact_text(repr(value))
    assert "'g': 1.6" in repr(redact(value))


def test_a_value_that_follows_its_name_in_a_list_is_hidden():
    value = {"headers": [("Authorization", "Bearer S")], "flags": ["--api-key", "S", "-v"], "columns": ["key", "value"]}
    shown = {"headers": [("Authorization", "<hidden>")], "flags": ["--api-key", "<hidden>", "-v"]}
    assert redact(value | {"secret_length": 4}) == value | shown | {"secret_length": 4}


def test_what_is_hidden_is_asked_for_by_name(monkeypatch):
    value = {"api_key": "abc", "servers": ("ftp://ann:pw@host",), "key": 3, "auth": ("ann", "pw")}
    with pytest.raises(UsageError, match=r"needs api_key and servers_0 and auth_0.*TRAXEL_SECRET_API_KEY"):
        reveal(redact(value), "The environment")
    monkeypatch.setenv("TRAXEL_SECRET_API_KEY", "abc")
    monkeypatch.setenv("TRAXEL_SECRET_SERVERS_0", "ftp://ann:pw@host")
    monkeypatch.setenv("TRAXEL_SECRET_AUTH_0", "ann")
    monkeypatch.setenv("TRAXEL_SECRET_AUTH_1", "pw")
    assert reveal(redact(value), "The environment") == value
