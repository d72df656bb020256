"""The resources that are free on each node, now and later."""
