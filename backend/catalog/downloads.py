"""Get models from the Hugging Face Hub into the home folder, and delete them again."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants as hub_constants

from ..common import units
from ..common.jobs import Progress
from ..errors import BadRequest, ConsoleError, DoesNotFit, HubFailure, NotFound
from ..portable.disk_budget import scan
from ..process.children import DEFAULT_STALL_SECONDS, run_job
from ..wire import DOWNLOAD_MARKER, download_record
from ..wire.hub import HubAnswer, HubFailed, ModelFiles
from ..wire.messages import Message
from .checkpoint import Model

Answer = TypeVar("Answer")

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
HUB_PAGE = re.compile(
    r"(https?://)?(www\.)?(huggingface|hf)\.co/(models/)?(?P<id>[^/?#]+/[^/?#]+?)(\.git)?([/?#]|$)",
    re.IGNORECASE,
)
OTHER_SECTIONS = ("datasets", "spaces", "collections", "papers", "docs", "blog")
REVISION = re.compile(r"/(?:tree|blob|resolve|commit)/([^/?#\s]+)")


def hub_id(text: str) -> str:
    """From an id, or from the address of any page of the model's on the Hub."""
    name = text.strip().strip("/")
    page = HUB_PAGE.match(name.replace(hub_constants.ENDPOINT, "hf.co", 1))
    if page:
        name = page["id"]
    if not HUB_ID.fullmatch(name) or (page and name.partition("/")[0] in OTHER_SECTIONS):
        raise BadRequest(
            Message("'{text}' is no Hugging Face id, which looks like org/name.", text=text[:200]),
            "model",
        )
    return name


def names_one_model(text: str) -> bool:
    """Otherwise it is words to search by."""
    return "/" in text and len(text.split()) == 1


def is_needed(name: str, listed: Model | None) -> bool:
    """Whether a command that is given this name should download it. `listed` is the catalog's entry."""
    return (listed is None or listed.may_be_unfinished) and bool(HUB_ID.fullmatch(name))


def names_other_revision(text: str) -> bool:
    """Downloads are of the main branch, whichever one a page's address shows."""
    found = REVISION.search(text)
    return found is not None and found[1] != "main"


async def ask_hub(
    arguments: list[str],
    answer_type: type[Answer],
    stall_seconds: float,
    tick: Callable[[], object] = lambda: None,
) -> Answer:
    """Runs a job that talks to the Hub, with the person's own token, proxy and mirror."""
    try:
        answer = await run_job(
            arguments, HubAnswer, environment=os.environ, tick=tick, stall_seconds=stall_seconds
        )
    except ConsoleError as error:
        raise HubFailure(error.message) from error
    if isinstance(answer, HubFailed):
        if answer.is_unknown_model:
            raise NotFound(answer.message, "model")
        raise HubFailure(answer.message)
    assert isinstance(answer, answer_type)
    return answer


async def download(
    model_id: str, folder: Path, progress: Progress, stall_seconds: float = DEFAULT_STALL_SECONDS
) -> None:
    """Resumes where a cancelled or failed download stopped."""
    target = folder / hub_id(model_id)
    progress(Message("Asking Hugging Face"), None)
    total = (await ask_hub(["download", model_id], ModelFiles, stall_seconds)).total_bytes
    missing, free = total - scan(target)[0], shutil.disk_usage(folder).free
    if missing > free:
        raise DoesNotFit(
            Message(
                "{model} needs {missing}; {free} is free.",
                model=model_id,
                missing=units.size(missing),
                free=units.size(free),
            )
        )
    target.mkdir(parents=True, exist_ok=True)
    (target / DOWNLOAD_MARKER).touch()

    def tick() -> int:
        done = min(scan(target)[0], total)
        progress(
            Message.quote(f"{units.size(done)} / {units.size(total)}"), units.share(done, total)
        )
        return done

    await ask_hub(["download", model_id, str(target)], ModelFiles, stall_seconds, tick)
    (target / DOWNLOAD_MARKER).unlink()
    progress(Message.quote(units.size(total)), 1.0)


def delete(model_id: str, folder: Path) -> None:
    target = folder / hub_id(model_id)
    shutil.rmtree(target)
    download_record(target).unlink(missing_ok=True)
    if not any(target.parent.iterdir()):
        target.parent.rmdir()
