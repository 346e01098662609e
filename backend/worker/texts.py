"""Comparing prompts as text. The console uses this too."""


def shared_length(first: str, second: str) -> int:
    """By bisection, since comparing slices is far quicker than a loop over characters."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
