"""Turning a MoE checkpoint into a hybrid one, and measuring what that cost."""
