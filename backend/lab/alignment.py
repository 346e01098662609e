"""Makes the sides of a trial as alike as their engines allow."""

from dataclasses import replace

from ..messages import Message
from ..planning import fit
from ..planning.launch import Launch


class Alignment:
    def __init__(self) -> None:
        # The defaults that are off on all sides, each with its reason.
        self.switched_off: dict[str, Message] = {}
        self._corrections = True

    def add(self, launch: Launch) -> None:
        """What this side cannot run is then switched off on the others."""
        if launch.engine.kind == "command":  # it has its own options, not ours
            return
        self.switched_off |= launch.notes
        if not launch.corrections:
            self._corrections = False

    def apply(self, launch: Launch) -> Launch:
        if launch.engine.kind == "command":
            return launch
        launch = launch.without(self.switched_off)
        if self._corrections or fit.needs_corrections(launch.settings, launch.engine):
            return launch
        return replace(launch, corrections=False)  # as another side has to
