"""What a distribution is: one file for each kind."""
