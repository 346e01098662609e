"""SQLite: its tables, the writer that keeps it off the inference path, and the queries."""
