"""The engine's side of `toolrt.coordination`. Loaded only for a runtime with a coordinator."""
