"""A row's images: how they are read, where they stand in its text, and who else gets them."""
