"""Oracles, tiny models and servers that the tests share."""
