"""Exact inference, the reference that approximations are measured against."""
