"""One GPU kernel that runs a member's whole solve, with its couplings held in registers."""
