"""Everything but HTTP and the command line. Nothing here imports `web`."""
