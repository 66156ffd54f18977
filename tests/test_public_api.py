"""What is promised for good: names, signatures, flags and gin names. docs/reference.md lists them, and is the pin.

After adding to them, write the page anew with `python -m tests.support.reference`. No line of it may be lost.
"""

from tests.support.runs import REPOSITORY, run_python


def test_the_reference_is_what_the_code_offers():
    # In a process of its own, where gin knows only Traxel's names.
    page = run_python("from tests.support.reference import page; print(page())")
    assert page.splitlines() == (REPOSITORY / "docs" / "reference.md").read_text().splitlines()
