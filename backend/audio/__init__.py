"""A client's audio file, decoded outside the console's process."""
