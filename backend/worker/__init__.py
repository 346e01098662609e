"""The code that runs in the console's child processes.

It runs under any engine's interpreter, so it imports only the standard library and the engine's
own packages, and its files import each other relatively.
"""
