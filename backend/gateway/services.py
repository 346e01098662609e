"""What serving a request needs of the rest of the console, and the steps before its turn."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ..common import large_bodies
from ..common.changes import Changes
from ..process.activity import Activity
from ..protocols.base import Call
from ..settings.saved import SavedSettings
from ..supervisor.slot import Slot
from . import attachments, checks
from .names import Named


@dataclass(frozen=True)
class Services:
    settings: SavedSettings
    activity: Activity
    changes: Changes
    resolve: Callable[[str], Awaitable[Named]]
    slot_of: Callable[[str], Slot]
    share_out_memory: Callable[[], None]


async def admit(
    services: Services, call: Call, named: Named, key_id: str = ""
) -> attachments.Readable:
    """Refuses what it can without loading the model."""
    model = named.model
    settings = services.settings.of(model.id)
    await large_bodies.run(call.size, lambda: checks.check_model(call, model))
    allow_remote = services.settings.console.allow_remote_images
    most_pixels = settings.under_profile(named.values).max_image_pixels
    readable = await attachments.resolve(call, model, allow_remote, key_id, most_pixels)
    await large_bodies.run(
        call.size, lambda: checks.check_size(call, readable.conversation, model, settings)
    )
    return readable
