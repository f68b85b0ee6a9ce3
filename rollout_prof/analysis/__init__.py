"""Turns logs into tables and figures."""
