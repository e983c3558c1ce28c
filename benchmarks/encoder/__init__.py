"""The converter's speed, memory and distortion."""
