"""Experts that have no fixed address: those that are offloaded, and those that EPLB moves."""
