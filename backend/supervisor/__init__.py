"""Starts, watches and stops the workers."""
