"""The loop, the implicit rule and batching. Nothing here knows a model."""
