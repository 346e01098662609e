"""What a child process can be started to do. Each file has a `main`, which `main.py` calls."""
