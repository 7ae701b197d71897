"""Ordinary calls on real tables, each beside the library that a user would otherwise pick."""
