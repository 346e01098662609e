"""Notices replies that have gone wrong, as they stream."""
