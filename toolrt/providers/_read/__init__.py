"""From the model: whole responses and streams, as dicts or SDK objects, become calls."""
