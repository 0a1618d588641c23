"""The default: a row of methods, each of which tests its own answer."""
