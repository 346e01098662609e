"""What goes into a model and what comes out of it, as plain functions that know no server."""
