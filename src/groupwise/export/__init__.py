"""Models that leave Groupwise: `export` and `merge`."""
