"""The forms in which models write tool calls: how to read, write and enforce each."""
