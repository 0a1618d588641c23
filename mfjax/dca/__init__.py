"""Direct coupling analysis: from a family of sequences to contacts and effects of mutations."""
