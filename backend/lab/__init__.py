"""Trials: a workload replayed on variants, to compare them or to find the one at fault."""
