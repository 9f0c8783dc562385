"""Backends turn a Program into something that runs."""
