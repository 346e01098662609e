"""Keeps a worker under the ceiling that the console gives it, and measures what prompts cost."""
