"""Random models, their writers, and a real server to try them on."""
