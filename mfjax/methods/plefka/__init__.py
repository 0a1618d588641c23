"""The Plefka expansion, to any order."""
