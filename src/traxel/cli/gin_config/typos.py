"""Mends or explains a line that gin cannot parse."""

import re

_CONSTANTS = {"true": "True", "false": "False", "none": "None", "null": "None"}
_BARE_TEXT = re.compile(r"(?!inf$|nan$)(?:[^\W\d]|[~/]|\.+/)[\w./~:+\\ -]*")


def mend(line: str) -> str | None:
    """Returns `name = value` with a constant capitalized or lost quotes put back; None if neither is amiss."""
    name, _, value = (part.strip() for part in line.partition("="))
    if value in _CONSTANTS.values():
        return None
    if value.lower() in _CONSTANTS:
        return f"{name} = {_CONSTANTS[value.lower()]}"
    return f"{name} = {value!r}" if _BARE_TEXT.fullmatch(value) else None


def explain(line: str) -> str:
    code = line.partition("#")[0].strip()
    if mended := mend(code):
        return f"Write: {mended}"
    if re.search("[\u2018\u2019\u201c\u201d]", code):
        return "Its quotes are curly: type them again as straight ones."
    if re.search(r"\\\w", code):
        return "Inside quotes a backslash starts an escape: write paths with forward slashes."
    if code.count("'") % 2 or code.count('"') % 2:
        return "A quote is not closed."
    if len(re.findall(r"[(\[{]", code)) != len(re.findall(r"[)\]}]", code)):
        return "A bracket is not closed."
    if "=" not in code:
        return "A binding has the form Name.parameter = value."
    return "A value is a Python literal, a @reference or a %macro: text needs quotes, and sums are not worked out."
