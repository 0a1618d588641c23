"""Sums over all other points j of exp(-|f_i - f_j|² / 2) x_j, in time linear in the points."""
