"""Gives mkdocstrings the public names as `help` shows them. The source alone would hide the flat keywords."""

import inspect

import griffe

from scripts.manual import public_api
from traxel.settings.documentation import documentation_of, type_text


class AsHelpShows(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for package in public_api.PACKAGES:
            module = pkg.modules_collection[package.__name__]
            members = {}
            for name, thing in public_api.exports_of(package).items():
                if public_api.paths()[thing] != f"{package.__name__}.{name}":
                    continue
                if inspect.isclass(thing):
                    members[name] = class_of(name, thing, module)
                elif inspect.isfunction(thing):
                    members[name] = function_of(name, thing, module)
                else:
                    members[name] = griffe.Attribute(name, docstring=module[name].docstring, parent=module)
            module.members |= members
            module.exports = list(members)


def class_of(name, kind, parent):
    bases = [base.__name__ for base in public_api.public_bases_of(kind)[:1]]
    made = griffe.Class(name, bases=bases, parent=parent)
    if public_api.takes_arguments(kind):
        made.set_member("__init__", griffe.Function("__init__", parameters=parameters_of(kind)))
        made.docstring = docstring_of(kind, made)
    else:
        made.docstring = griffe.Docstring(
            kind.__doc__, parent=made, parser="google", parser_options={"warnings": False}
        )
    for member_name, member in public_api.members_of(kind).items():
        if inspect.isfunction(member):
            made.set_member(member_name, function_of(member_name, member, made))
        else:
            made.set_member(member_name, griffe.Attribute(member_name, docstring=griffe.Docstring(member.__doc__)))
    return made


def function_of(name, function, parent):
    returns = type_text(inspect.signature(function).return_annotation).strip("'")
    is_telling = "Any" not in returns and "Union" not in returns  # Otherwise the summary says more.
    made = griffe.Function(name, parameters=parameters_of(function), returns=returns if is_telling else None)
    made.parent = parent
    made.docstring = docstring_of(function, made)
    return made


def parameters_of(thing):
    """A signature shows groups of settings as `**settings`, since the tables below it list them."""
    arguments, declared = documentation_of(thing)[1], inspect.signature(thing).parameters
    kinds = {name: griffe.ParameterKind[each.kind.name.lower()] for name, each in declared.items()}
    shown = [(argument.name.lstrip("*"), argument.default) for argument in arguments if not argument.group]
    parameters = [griffe.Parameter(name, kind=kinds[name], default=default) for name, default in shown]
    if len(shown) < len(arguments):
        parameters.append(griffe.Parameter("settings", kind=griffe.ParameterKind.var_keyword))
    return griffe.Parameters(*parameters)


def docstring_of(thing, parent):
    """Each group of settings gets a table. Those that a base class lists are only named."""
    text, arguments = documentation_of(thing)
    docstring = griffe.Docstring(text, parent=parent)
    description, *others = docstring.parse("google", warnings=False)
    base = next(iter(public_api.public_bases_of(thing)), None) if inspect.isclass(thing) else None
    of_base = documentation_of(base)[1] if base and public_api.takes_arguments(base) else []
    inherited = [argument for argument in arguments if argument.group and argument in of_base]
    own = [argument for argument in arguments if argument not in inherited]
    sections = [description]
    for group in dict.fromkeys(argument.group for argument in own):
        rows = [
            griffe.DocstringParameter(each.name, description=unwrapped(each), annotation=each.type, value=each.default)
            for each in own
            if each.group == group
        ]
        sections.append(griffe.DocstringSectionParameters(rows, title=group and f"{group.removesuffix('.')}:"))
    if inherited:
        link, names = f"[`{base.__name__}`][{public_api.paths()[base]}]", (f"`{each.name}`" for each in inherited)
        sections.append(griffe.DocstringSectionText(f"It also takes these settings of {link}: {', '.join(names)}."))
    docstring.parsed = [*sections, *others]
    return docstring


def unwrapped(argument):
    return " ".join(argument.description.split())
