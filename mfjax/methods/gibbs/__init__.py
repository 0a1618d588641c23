"""Gibbs sampling: the reference for models too large to sum."""
