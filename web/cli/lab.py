"""`mlx-console compare`, `diagnose` and `inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from ...backend.errors import BadRequest
from ...backend.home import Home
from ...backend.lab import export, variants, workload, workload_files
from ...backend.lab.bench import TrialBench
from ...backend.lab.compare import DEFAULT_REPEATS, Comparison
from ...backend.lab.diagnose import Diagnosis, settings_of_request
from ...backend.lab.trials import TrialPlan, Trials
from ...backend.messages import Message
from ...backend.text_files import read_text
from ...backend.watch.reply_watch import inspect_text
from ...backend.workspace import Workspace
from .common import DEFAULT_HOME, HomeOption, JsonOption, ModelDirs, clear_errors, result, run, say

ModelOption = Annotated[str, typer.Option(help="The model's id.")]
WorkloadOption = Annotated[
    Path | None,
    typer.Option("--workload", help="JSON Lines, JSON, CSV, .xlsx, or a prompt per line."),
]
RequestOption = Annotated[
    list[int] | None, typer.Option("--request", help="A request from the log. May be repeated.")
]
WithPrompts = Annotated[
    bool, typer.Option("--with-prompts", help="Put your prompts and replies in the report.")
]


def _workload(
    bench: TrialBench, file: Path | None, requests: list[int] | None
) -> workload.Workload:
    if file and requests:
        raise BadRequest(Message("Give --workload or --request, not both."))
    if file:
        return workload_files.read(file)
    if requests:
        return workload.from_log(bench.workspace.requests, requests)
    return workload.built_in(bench.model.context_length)


def _run_trial(plan: TrialPlan, as_json: bool, with_prompts: bool) -> None:
    trials = Trials(plan.bench.workspace.database)
    trial = trials.create(plan)
    run(trials.run(trial, plan, say))
    assert trial.result
    document = export.as_json(trial.result, with_prompts)
    result(as_json, document, export.as_markdown(trial, with_prompts))


def compare(
    model: ModelOption,
    variant: Annotated[
        list[str], typer.Option(help="default, saved, or changes such as engine=0.7.0,kv_bits=4.")
    ],
    model_dir: ModelDirs = None,
    file: WorkloadOption = None,
    request: RequestOption = None,
    repeats: Annotated[int, typer.Option(help="Fresh runs of each variant.")] = DEFAULT_REPEATS,
    with_prompts: WithPrompts = False,
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonOption = False,
) -> None:
    """Compare memory, speed and output of two or more variants."""
    with clear_errors():
        bench = TrialBench(Workspace(Home(home), model_dir or []), model)
        plan = Comparison(bench, _workload(bench, file, request), variant, repeats)
        _run_trial(plan, as_json, with_prompts)


def diagnose(
    model: ModelOption,
    model_dir: ModelDirs = None,
    file: WorkloadOption = None,
    request: RequestOption = None,
    good: Annotated[str | None, typer.Option(help="By default, everything optional off.")] = None,
    bad: Annotated[
        str | None, typer.Option(help="By default, the request's own or the saved.")
    ] = None,
    engines: Annotated[
        str | None, typer.Option(help="Engines to bisect, oldest first: A,B,C.")
    ] = None,
    symptom: Annotated[str, typer.Option(help="output, memory or speed.")] = "output",
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonOption = False,
) -> None:
    """Find the setting or version that causes bad output, more memory or less speed."""
    with clear_errors():
        if not file and not request:
            raise BadRequest(
                Message("Give --workload FILE or --request ID, to show the symptom on.")
            )
        workspace = Workspace(Home(home), model_dir or [])
        bench, saved = TrialBench(workspace, model), workspace.settings.of(model)
        bad_settings = saved
        if bad is not None:
            bad_settings = variants.parse(bad, saved)
        elif request:
            bad_settings = settings_of_request(workspace, model, request[0])
        engine_names = None
        if engines is not None:
            engine_names = [name.strip() for name in engines.split(",")]
        plan = Diagnosis(
            bench,
            _workload(bench, file, request),
            symptom,
            bad=bad_settings,
            good=None if good is None else variants.parse(good, saved),
            engines=engine_names,
        )
        _run_trial(plan, as_json, with_prompts=False)


def inspect(
    file: Annotated[Path, typer.Argument(help="A reply, as plain text.")],
    thinking_open: Annotated[
        bool, typer.Option("--thinking-open", help="The prompt had already opened <think>.")
    ] = False,
    home: HomeOption = DEFAULT_HOME,
    as_json: JsonOption = False,
) -> None:
    """Check a saved reply for loops and stray reasoning tags."""
    with clear_errors():
        findings = inspect_text(read_text(file), thinking_open)
        lines = []
        for found in findings:
            line = f"{found['kind']}: {found['detail']}"
            if "sample" in found:
                line += f" From character {found['start']:,}: {found['sample']!r}"
            lines.append(line)
        result(as_json, {"findings": findings}, "\n".join(lines) or "No loops or stray tags.")
