"""The settings schema, and the saved revisions."""
