"""The engines that can serve a model: mlx-vlm versions, and other servers."""
