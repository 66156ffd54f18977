"""Fixes or explains a line that gin cannot parse."""

import re

_CONSTANTS = {"true": "True", "false": "False", "none": "None", "null": "None"}
_BARE_TEXT = re.compile(r"(?!inf$|nan$)(?:[^\W\d]|[~/]|\.+/|\d[\w.-]*/(?![\d. ]*$))[\w./~:+=\\ -]*")


def fix(line: str) -> str | None:
    """Returns `name = value` with constants capitalized and lost quotes put back; None if neither is amiss."""
    name, _, value = (part.strip() for part in line.partition("="))
    if re.fullmatch(r"[\[(][^'\"]*[])]", value):
        fixed = re.sub(r"[^][(), ][^][(),]*", lambda item: _fix_item(item[0].rstrip()), value)
    else:
        fixed = _fix_item(value)
    return None if fixed.replace(" ", "") == value.replace(" ", "") else f"{name} = {fixed}"


def _fix_item(text: str) -> str:
    return _CONSTANTS.get(text.lower()) or (repr(text) if _BARE_TEXT.fullmatch(text) else text)


def explain(line: str) -> str:
    code = line.partition("#")[0].strip()
    if fixed := fix(code):
        return f"Write: {fixed}"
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
