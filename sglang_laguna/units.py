"""Bytes in the units that messages and options use."""

MIB, GIB = 2**20, 2**30
