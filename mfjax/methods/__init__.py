"""How a distribution is approximated: one file for each family."""
