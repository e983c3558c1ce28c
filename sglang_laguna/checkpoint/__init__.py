"""Opening a checkpoint in any layout, and reading one rank's share of its experts."""
