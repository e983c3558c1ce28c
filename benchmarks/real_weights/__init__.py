"""Real weights, encoded by exllamav3 itself, on a real server."""
