"""Descriptions of the public surface as plain JSON values, so that two releases can be compared."""

import inspect
import json
from collections import defaultdict
from importlib import import_module

import typer


def command_line():
    """Each command's arguments, in order, and its options, by each of their spellings."""
    from farm.cli import app

    def described(parameter):
        return {
            "required": parameter.required,
            "repeatable": parameter.multiple or parameter.nargs == -1,
            "is_flag": getattr(parameter, "is_flag", False),
            "default": parameter.default,
        }

    def walk(name, command):
        arguments = [x for x in command.params if x.param_type_name == "argument"]
        options = {flag: described(x) for x in command.params if x not in arguments for flag in x.opts}
        yield name, {"arguments": list(map(described, arguments)), "options": options}
        for word, inner in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {word}", inner)

    return json.loads(json.dumps(dict(walk("farm", typer.main.get_command(app)))))


def public_object(name):
    """For a name such as `farm:Program.run`."""
    module, _, path = name.partition(":")
    found = import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def parameters(function):
    return [
        {"name": x.name, "kind": x.kind.name, "default": None if x.default is x.empty else repr(x.default)}
        for x in inspect.signature(function).parameters.values()
    ]


def json_fields(value):
    """The JSON types that occur at each path, such as `.results[].status`."""
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
    found = defaultdict(set)

    def walk(path, inner):
        found[path].add(names.get(type(inner), "null"))
        if isinstance(inner, dict):
            for name, item in inner.items():
                walk(f"{path}.{name}", item)
        elif isinstance(inner, list):
            for item in inner:
                walk(f"{path}[]", item)

    walk("", value)
    return {path: sorted(types) for path, types in found.items()}


def json_answers(commands, run):
    """Runs the commands in order, and yields the fields that each prints.

    In a command, `{batch}` and `{key}` stand for the batch and a kernel of the latest submission.
    """
    names = {}
    for command in commands:
        answer = json.loads(run(*command.format(**names).split(), "--json"))
        if command.startswith("submit"):
            names["batch"] = answer["batch"]
            for result in answer.get("results", ()):
                if result["kernels"]:
                    names["key"] = result["kernels"][0]
        yield command, json_fields(answer)
