"""The `groupwise` command: arguments in, text out."""
