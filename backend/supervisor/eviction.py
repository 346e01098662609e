"""Which model gives way."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resident:
    id: str
    size: int
    pinned: bool
    busy: bool
    used_at: float


def victims(residents: list[Resident], needed: int, limit: int) -> list[Resident] | None:
    """The models to unload so that `needed` bytes fit, or None if they cannot.

    Idle ones go first, the least recently used first. A busy one is drained before it goes.
    """
    excess = sum(resident.size for resident in residents) + needed - limit
    chosen = []
    for resident in sorted(residents, key=lambda resident: (resident.busy, resident.used_at)):
        if excess > 0 and not resident.pinned:
            chosen.append(resident)
            excess -= resident.size
    return chosen if excess <= 0 else None
