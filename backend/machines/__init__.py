"""The machines that can join this one in running a model, and how they are reached."""
