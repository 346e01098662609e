"""The console's side of the prefix cache: the folder on disk, and why a request missed."""
