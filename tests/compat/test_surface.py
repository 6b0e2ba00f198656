"""Today's commands, JSON, Python API and HTTP API offer all that those of release 0.1 did."""

import pytest

import farm
from tests.compat import surface
from tests.compat.frozen import read_json


def test_every_command_takes_the_arguments_and_options_that_it_took():
    today = surface.command_line()
    for name, frozen in read_json("command-line.json").items():
        arguments, options = today[name]["arguments"], today[name]["options"]
        assert arguments[: len(frozen["arguments"])] == frozen["arguments"], name
        assert {flag: options.get(flag) for flag in frozen["options"]} == frozen["options"], name
        added = arguments[len(frozen["arguments"]) :]
        added += [x for flag, x in options.items() if flag not in frozen["options"]]
        assert not any(x["required"] for x in added), name


def test_the_json_of_every_command_has_the_fields_that_it_had(cli, old_home):
    frozen = read_json("json-fields.json")
    for command, today in surface.json_answers(frozen, lambda *words: cli(*words).out):
        for path, types in frozen[command].items():
            assert path in today, f"farm {command}: {path} is gone"
            assert types == ["null"] or set(today[path]) <= set(types), f"farm {command}: {path}"


def test_python_functions_take_the_calls_that_they_took():
    for name, frozen in read_json("python.json")["functions"].items():
        today = surface.parameters(surface.public_object(name))
        positional = [x for x in frozen if x["kind"].startswith("POSITIONAL")]
        assert today[: len(positional)] == positional, name
        assert [x for x in frozen if x not in today] == [], name
        assert all(x["default"] or x["kind"].startswith("VAR") for x in today if x not in frozen), name


def test_python_objects_have_the_attributes_that_they_had():
    frozen = read_json("python.json")
    assert all(surface.public_object(name) for name in frozen["attributes"])
    assert all(hasattr(farm.FarmError("message"), name) for name in frozen["error_fields"])


PROSE = ("description", "summary", "title", "operationId")


def incompatibilities(old, new, path, is_request):
    """Where the OpenAPI object `new` no longer offers what `old` did. Both have their references resolved."""
    if isinstance(old, dict) and isinstance(new, dict):
        if isinstance(new.get("required"), list):
            before, now = set(old.get("required", ())), set(new["required"])
            # A request may need no more fields than it did, and a reply may promise no fewer.
            yield from (f"{path}: {name}" for name in (now - before if is_request else before - now))
        for name, value in old.items():
            is_field = path.endswith("/properties")
            if is_field or not (name in PROSE or (name == "required" and isinstance(value, list))):
                yield from incompatibilities(
                    value, new.get(name, ...), f"{path}/{name}", is_request or name == "requestBody"
                )
    elif isinstance(old, list) and isinstance(new, list):
        for n, item in enumerate(old):
            candidates = new[n : n + 1] if path.endswith("prefixItems") else new
            if all(any(incompatibilities(item, x, path, is_request)) for x in candidates):
                yield f"{path}/{n}"
    elif old != new and new != rf"{old}(?!\n)":  # in JSON Schema, a pattern's "$" means that already
        yield path


def resolved(document):
    """The routes, with each schema in place of the references to it, since a schema's name may change."""

    def resolve(value, open_names=()):
        if isinstance(value, list):
            return [resolve(x, open_names) for x in value]
        if not isinstance(value, dict):
            return value
        if isinstance(value.get("$ref"), str):
            name = value["$ref"].rpartition("/")[2]
            return (
                {}
                if name in open_names
                else resolve(document["components"]["schemas"][name], (*open_names, name))
            )
        # A discriminator only repeats the tags of its alternatives, under their schemas' names.
        return {name: resolve(x, open_names) for name, x in value.items() if name != "discriminator"}

    return resolve(document["paths"])


def test_the_http_api_offers_what_it_did(remote):
    today = remote.http.get("/openapi.json").json()
    assert (
        list(incompatibilities(resolved(read_json("openapi.json")), resolved(today), "", is_request=False))
        == []
    )


@pytest.mark.parametrize(
    ("schema", "change"),
    [
        ("Progress", lambda x: x["properties"].pop("jobs_left")),
        ("Progress", lambda x: x["properties"]["state"]["enum"].remove("done")),
        ("Progress", lambda x: x["required"].remove("ok")),
        ("Launch", lambda x: x["properties"]["kernel"].update(type="integer")),
        ("Request", lambda x: x["required"].append("verify")),
    ],
)
def test_a_loss_in_the_http_api_is_noticed(schema, change):
    changed = read_json("openapi.json")
    change(changed["components"]["schemas"][schema])
    assert any(
        incompatibilities(resolved(read_json("openapi.json")), resolved(changed), "", is_request=False)
    )
