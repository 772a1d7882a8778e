"""What `groupwise eval` does: sit a model, keep its attempts, and draw figures from them."""
