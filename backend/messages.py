"""`Message`, for the console's side. It is defined in `worker/`, which can import nothing from here."""

from .worker.messages import Message

__all__ = ["Message"]
