"""A Griffe extension: what reading the source alone does not show."""

import inspect

import griffe

import eigenfit
from eigenfit._models.result import KINDS


def _show_true_defaults(func):
    """Griffe would call the first of a set of choices the default."""
    func.docstring.parser, func.docstring.parser_options = "numpy", {"warnings": False}
    for section in func.docstring.parsed:
        for described in section.value if section.kind.value == "parameters" else ():
            if described.name in func.parameters and not described.name.startswith("*"):
                described.value = func.parameters[described.name].default


class AsRun(griffe.Extension):
    def on_function(self, *, func, **_):
        """Take the docstring that `help` shows, which may be inherited or completed on import."""
        owner = eigenfit.plot if ".plot." in func.path else KINDS.get(func.parent.name)
        member = getattr(owner, func.name, None)
        if inspect.isfunction(member) and (text := inspect.getdoc(member)):
            func.docstring = griffe.Docstring(text, parent=func, parser="numpy")
        if func.docstring:
            _show_true_defaults(func)

    def on_class_members(self, *, cls, **_):
        for name, member in list(cls.functions.items()):
            if any(d.callable_path.endswith("scoped_property") for d in member.decorators):
                line = {"lineno": member.lineno, "docstring": member.docstring}
                cls.set_member(name, griffe.Attribute(name, **line))
