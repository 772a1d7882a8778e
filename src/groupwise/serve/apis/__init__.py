"""Each HTTP API: how its requests become a `Call`, and how replies are written in it."""
