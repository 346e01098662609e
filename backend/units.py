"""Figures as people read them. Sizes are decimal: 1 GB is 10^9 bytes."""

UNKNOWN = "–"
GB = 1_000_000_000
MB = 1_000_000


def size(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if abs(value) >= GB:
        return f"{value / GB:,.2f} GB"
    if abs(value) >= MB:
        return f"{value / MB:,.{int(abs(value) < 100 * MB)}f} MB"
    return f"{value / 1000:,.1f} kB" if abs(value) >= 1000 else f"{value:.0f} B"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 1:
        return f"{seconds * 1000:.{int(seconds < 0.01)}f} ms"
    if seconds < 120:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def count(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def rate(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.{int(value < 100)}f} tok/s"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.{int(0 < share < 0.1 or 0.99 < share < 1)}%}"


def share(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
