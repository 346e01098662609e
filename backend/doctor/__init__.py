"""Check, on this machine, what the console relies on of the system and the engine."""
