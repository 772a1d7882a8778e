"""The MLX back end, on mlx-lm's models."""

import os

# On the newest chips, MLX would otherwise round float32 products to about three digits.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
