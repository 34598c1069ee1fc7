"""Tool definitions: everything that is checked and compiled once, before any call."""
