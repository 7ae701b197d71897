"""What is saved of a result: a header of JSON, and named arrays."""

import json
from typing import Any

from eigenfit._data import Labels
from eigenfit._data.members import Members
from eigenfit._models.result import Result, unwrapped

from .migrations import migrated
from .schema import FORMAT, RESTORERS, SCHEMAS


def contents_of(result: Result) -> tuple[str, dict[str, Any]]:
    """The arrays stay in the result's library."""
    arrays: dict[str, Any] = {}
    header = {"format": FORMAT, "result": _describe(result, "", arrays)}
    return json.dumps(header, default=lambda value: value.state()), arrays


def restored(header: dict[str, Any], arrays: dict[str, Any]) -> Result:
    """From today's format or an earlier one."""
    return _restore(header["result"], "", arrays, header["format"])


def _describe(result: Result, prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """The header's entry for a result, whose arrays are added to `arrays`."""
    kind = type(result).__name__
    schema = SCHEMAS[kind]
    values = schema.values(result)
    static = {name: values[name] for name in schema.static.split()}
    static["labels"] = vars(result.labels)
    entry: dict[str, Any] = {"kind": kind, "static": static, "absent": [], "parts": {}}
    for name in schema.arrays.split():
        value = values[name]
        if value is None:
            entry["absent"].append(name)
        elif isinstance(value, Result):
            entry["parts"][name] = _describe(value, f"{prefix}{name}.", arrays)
        else:
            arrays[prefix + name] = unwrapped(value)
    return entry


def _restore(entry: dict[str, Any], prefix: str, arrays: dict[str, Any], version: int) -> Result:
    values: dict[str, Any] = dict.fromkeys(entry["absent"]) | entry["static"]
    names = (values["labels"][key] for key in ("variables", "responses"))
    variables, responses = (None if found is None else tuple(found) for found in names)
    members = values["labels"].get("members")
    members = members and Members.from_state(members)
    values["labels"] = Labels(variables, responses, values["labels"]["library"], members)
    for path, array in arrays.items():
        owner, _, name = path.rpartition(".")
        if owner == prefix.removesuffix("."):
            values[name] = array
    for name, part in entry["parts"].items():
        values[name] = _restore(part, f"{prefix}{name}.", arrays, version)
    values = migrated(entry["kind"], values, version)
    for name in values.keys() & RESTORERS:
        values[name] = None if values[name] is None else RESTORERS[name](values[name])
    schema = SCHEMAS[entry["kind"]]
    saved = ("labels", *schema.arrays.split(), *schema.static.split())
    values = {name: unwrapped(values[name]) for name in saved}
    return schema.kind(**schema.fields(schema.kind, values))
