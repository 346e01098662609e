"""Choosing a model that is not on this machine yet: suggestions, search, and a check before its download."""
