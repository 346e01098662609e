"""The `mlx-console` command."""
