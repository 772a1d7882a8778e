"""Episodes: several turns, with tools and an environment between them."""
