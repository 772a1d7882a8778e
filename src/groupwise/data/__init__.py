"""From users' files to problems, and from problems to token ids."""
