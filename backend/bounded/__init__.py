"""Work on a client's input in a child process, where it can be ended."""
