"""Stop sequences, which the engine ignores, matched across chunks."""


class Stops:
    def __init__(self, sequences: list[str]) -> None:
        self._sequences = sequences
        self._held = ""
        self.matched: str | None = None
        # How many characters of what was fed have not gone out.
        self.withheld = 0

    def feed(self, text: str) -> str:
        """The text that may go out. An end that could begin a sequence is held back."""
        if not self._sequences:
            return text
        released = self._released(self._held + text)
        self.withheld += len(text) - len(released)
        return released

    def _released(self, text: str) -> str:
        self._held = ""
        starts = {stop: text.find(stop) for stop in self._sequences}
        found = [(at + len(stop), at, stop) for stop, at in starts.items() if at >= 0]
        if found:
            _, start, self.matched = min(found)
            return text[:start]
        for start in range(max(0, len(text) - max(map(len, self._sequences)) + 1), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._sequences):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        self.withheld -= len(held)
        return held
