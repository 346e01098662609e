"""What a worker needs to be one rank of a group, on the engine's `mlx.distributed`."""
