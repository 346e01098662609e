"""Matrix products through mlx, for a process that has not imported it yet."""


def errors(rows, columns, depth):
    import mlx.core as mx
    import numpy as np

    random = np.random.default_rng(0)
    left, right = (random.standard_normal((n, depth), np.float32) for n in (rows, columns))
    exact = left.astype(np.float64) @ right.T
    inputs, weights = mx.array(left), mx.array(right)
    transposed = np.array(inputs @ weights.T)
    return {
        "transposed": abs(transposed - exact).max(),
        "plain": abs(np.array(inputs @ mx.contiguous(weights.T)) - exact).max(),
        "against_one_row": abs(transposed[-1:] - np.array(inputs[-1:] @ weights.T)).max(),
    }
