"""/api/openapi.json describes every route under /api, and what they really answer."""

import jsonschema
import pytest

from release import surface
from support import script
from support.running import prose, user


@pytest.fixture(scope="module")
def description(console):
    return console.api("GET", "openapi.json")


def closed(schema):
    """So that a key which is answered and not described is an error."""
    if isinstance(schema, dict):
        inner = {name: closed(value) for name, value in schema.items()}
        return {"additionalProperties": False} | inner if "properties" in schema else inner
    return list(map(closed, schema)) if isinstance(schema, list) else schema


def check(description, content, value):
    schema = content["content"]["application/json"]["schema"]
    jsonschema.validate(value, schema | {"components": closed(description["components"])})


def test_it_has_every_route(description, tmp_path):
    routes, _ = surface.routes_and_python_names(tmp_path / "home")
    described = [f"{m.upper()} {path}" for path, item in description["paths"].items() for m in item]
    assert sorted(described) == [route for route in routes if " /api/" in route]


def test_real_answers_fit_it(console, description):
    console.chat("agent", script.LOOP, max_tokens=33)
    for clock in ("14:02", "14:03"):
        console.chat("agent", [{"role": "system", "content": clock}, *user(prose(400))])
    agent = {"model": "agent"}
    calls = [
        ("get", path, None, agent) for path, item in description["paths"].items() if "get" in item
    ]
    calls += [
        ("patch", "/api/settings", {"top_k": 3, "profiles": {"a": {}}}, agent),
        ("post", "/api/render", console.body("agent", "hi"), {"route": "chat/completions"}),
        ("delete", "/api/cache", None, agent),
        ("post", "/api/models/load", agent, {"wait": "true"}),
        ("post", "/api/models/unload", agent, {}),
        ("post", "/api/models/forget", agent, {}),
        ("delete", "/api/jobs/{id}", None, {}),
    ]
    failures = []
    for method, path, body, query in calls:
        operation = description["paths"][path][method]
        response = console.http.request(method, path.format(id=1), json=body, params=query)
        if body:
            check(description, operation["requestBody"], body)
        status = str(response.status_code) if response.is_success else "default"
        check(description, operation["responses"][status], response.json())
        if not response.is_success:
            failures.append(path)
    assert failures == ["/api/hub/model", "/api/models/forget", "/api/jobs/{id}"]


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("usage?days=-1", "days"),
        ("conversations?limit=10001", "limit"),
        ("requests?conversation=x", "conversation"),
        ("requests?since=nan", "since"),
        ("window", "model"),
        ("hub/model", "id"),
    ],
)
def test_a_bad_query_names_its_field(console, path, field):
    response = console.http.get(f"/api/{path}")
    assert (response.status_code, response.json()["error"]["field"]) == (400, field)
