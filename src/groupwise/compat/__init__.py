"""Other tools' command lines, as tables. Nothing in the core knows of them."""
