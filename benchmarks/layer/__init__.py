"""One layer of routed experts: ours, and its peers."""
