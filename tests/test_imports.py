"""The allowed direction of every import, wherever in a file it stands."""

import ast
import graphlib
import importlib.util
import sys

import pytest

from mlx_console.backend.home import PROJECT

# Lowest first. A part may import itself and the parts on earlier lines, but none beside it.
LAYERS = [
    ["backend.worker"],
    ["backend.messages", "backend.units", "backend.changes", "backend.macos"],
    ["backend.stalls", "backend.process_groups", "backend.large_bodies"],
    ["backend.errors", "backend.validation"],
    ["backend.conversation", "backend.agents", "backend.bounded"],
    ["backend.protocols"],
    ["backend.home", "backend.text_files", "backend.jobs"],
    ["backend.activity", "backend.version", "backend.keys"],
    ["backend.store"],
    ["backend.contact"],
    ["backend.remote"],
    ["backend.settings", "backend.service"],
    ["backend.processes"],
    ["backend.catalog", "backend.engines", "backend.machines", "backend.cache", "backend.watch"],
    ["backend.planning"],
    ["backend.workspace", "backend.doctor"],
    ["backend.supervisor"],
    ["backend.gateway", "backend.retention"],
    [
        "backend.lab",
        "backend.backlog",
        "backend.housekeeping",
        "backend.log_export",
        "backend.missing_models",
        "backend.losses",
    ],
    ["backend.notices"],
    ["backend.console"],
    ["web"],
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}

# The console may import these parts of the worker, so they keep to the standard library.
SHARED_WITH_CONSOLE = {
    f"backend.worker.{name}"
    for name in ("wire", "messages", "disk_budget", "corrections", "hooks", "channel", "texts")
} | {"backend.worker.cpu.libraries", "backend.worker.cpu.building", "backend.worker.darwin"}
SHARED_WITH_CONSOLE |= {"backend.worker.memory.costs", "backend.worker.memory.terms"}
SHARED_WITH_CONSOLE |= {"backend.worker.engine.embedding_terms", "backend.worker.bounds"}
SHARED_WITH_CONSOLE |= {"backend.worker.group.terms", "backend.worker.group.thunderbolt"}
# The worker runs in an engine's environment, which has these and nothing of ours.
ENGINE = {"mlx", "mlx_vlm", "fastapi", "numpy", "transformers", "tokenizers", "cider", "llguidance"}
WORKER_LIBRARIES = ENGINE | {"PIL", "huggingface_hub", "safetensors", "uvicorn", "xxhash"}
BACKEND_LIBRARIES = {
    "PIL", "aiohttp", "alembic", "cachetools", "chardet", "huggingface_hub", "jinja2", "openpyxl", "psutil",
    "pydantic", "pydantic_core", "pypdf", "regex", "sqlalchemy", "sqlmodel", "typing_extensions",
    "uv", "xxhash", "jsonschema", "referencing", "llguidance",
}  # fmt: skip
WEB_LIBRARIES = {
    "babel", "jinja2", "prometheus_client", "pydantic", "pydantic_core", "rich", "sse_starlette",
    "starlette", "typer", "typing_extensions", "uvicorn", "uvloop",
}  # fmt: skip

FILES = {
    ".".join(path.relative_to(PROJECT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("backend", "web")
    for path in (PROJECT / folder).rglob("*.py")
}


def imports_of(module, source):
    """The modules of ours that it imports, and the other packages."""
    is_package = FILES[module].name == "__init__.py"
    package = module if is_package else module.rpartition(".")[0]
    ours, packages = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            packages |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            packages.add(node.module.partition(".")[0])
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, f"top.{package}").removeprefix("top.")
            members = [f"{base}.{alias.name}" for alias in node.names]
            ours |= {member if member in FILES else base for member in members}
    return ours, packages - sys.stdlib_module_names


def part_of(module):
    return next((part for part in LEVELS if f"{module}.".startswith(f"{part}.")), None)


def libraries_for(module):
    if module in SHARED_WITH_CONSOLE:
        return set()
    by_part = {"backend.worker": WORKER_LIBRARIES, "web": WEB_LIBRARIES}
    return by_part.get(part_of(module), BACKEND_LIBRARIES)


def may_import(module, other):
    part, other_part = part_of(module), part_of(other)
    if other_part == "backend.worker" and (part != other_part or module in SHARED_WITH_CONSOLE):
        return other in SHARED_WITH_CONSOLE
    return part == other_part or (other_part is not None and LEVELS[other_part] < LEVELS[part])


def forbidden(module, source):
    ours, packages = imports_of(module, source)
    return {other for other in ours if not may_import(module, other)} | (
        packages - libraries_for(module)
    )


def test_every_file_is_in_a_layer():
    assert [module for module in FILES if part_of(module) is None] == ["backend"]


def test_every_import_points_down():
    found = {module: forbidden(module, path.read_text()) for module, path in FILES.items()}
    assert {module: others for module, others in found.items() if others} == {}


def test_no_import_circle_remains():
    graph = {module: imports_of(module, path.read_text())[0] for module, path in FILES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # it raises, and names the circle
    assert "backend.supervisor.slot" in graph["backend.supervisor.supervisor"]


@pytest.mark.parametrize(
    ("module", "line", "culprit"),
    [
        ("backend.worker.jobs.serve", "import starlette", "starlette"),
        ("backend.worker.report", "from ..errors import BadRequest", "backend.errors"),
        ("backend.worker.wire", "def later():\n import mlx.core", "mlx"),
        ("backend.worker.hooks", "import mlx_console.web", "mlx_console"),
        ("backend.console", "from starlette.requests import Request", "starlette"),
        (
            "backend.console",
            "from .worker.corrections import lookup",
            "backend.worker.corrections.lookup",
        ),
        ("backend.console", "from ..web import api", "web.api"),
        ("backend.cache.disk", "from ..watch import loops", "backend.watch.loops"),
        ("web.api", "import mlx_vlm", "mlx_vlm"),
    ],
)
def test_the_rules_refuse(module, line, culprit):
    assert forbidden(module, line) == {culprit}
