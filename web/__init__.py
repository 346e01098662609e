"""HTTP and the command line. Routes and commands parse, call the backend, and render."""
