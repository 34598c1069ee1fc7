"""Translates a tool's JSON Schema into the subset that a provider takes."""
