"""The MLX back end, on mlx-lm's models."""
