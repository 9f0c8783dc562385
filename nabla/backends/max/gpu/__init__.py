"""Lowering for GPUs: graphs of MAX's own ops, with the host between them."""
