"""Belief propagation: the Bethe approximation and its tree-reweighted form."""
