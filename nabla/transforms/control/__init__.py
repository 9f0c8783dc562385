"""Branches and loops that stay so in the Program."""
