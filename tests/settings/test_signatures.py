"""What editors and type checkers are told of the flat keywords."""

from tests.support import signatures


def test_the_stub_is_what_the_settings_declare():
    """If this fails, run `python -m tests.support.reference`."""
    assert signatures.stub().splitlines() == signatures.PATH.read_text().splitlines()
