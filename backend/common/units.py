"""Figures as people read them. Sizes are decimal: 1 GB is 10^9 bytes."""

from datetime import UTC, datetime

UNKNOWN = "–"
GB = 1_000_000_000
MB = 1_000_000


def size(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if abs(value) >= GB:
        return f"{value / GB:,.2f} GB"
    if abs(value) >= 100 * MB:
        return f"{value / MB:,.0f} MB"
    if abs(value) >= MB:
        return f"{value / MB:,.1f} MB"
    if abs(value) >= 1000:
        return f"{value / 1000:,.1f} kB"
    return f"{value:.0f} B"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 0.01:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.2f} s"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"


def roughly(seconds: float) -> str:
    """For a time that is only foreseen."""
    if seconds < 85:
        return f"{max(5, round(seconds / 5) * 5)} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else duration(seconds)


def count(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}"


def rate(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value < 100:
        return f"{value:,.1f} tok/s"
    return f"{value:,.0f} tok/s"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    if 0 < share < 0.1 or 0.99 < share < 1:  # near the ends, a whole number would say too little
        return f"{share:.1%}"
    return f"{share:.0%}"


def shift(ratio: float) -> str:
    """A ratio as its difference from 1, such as +5%."""
    return f"{min(ratio - 1, 99.99):+.0%}"


def nats(value: float | None) -> str:
    """To two digits, and with no exponent."""
    if value is None:
        return UNKNOWN
    if 0 < value < 0.0001:
        return "< 0.0001"
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def share(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def timestamp(seconds: float) -> str:
    """Unix time in RFC 3339."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
