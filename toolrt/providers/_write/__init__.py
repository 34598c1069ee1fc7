"""To the model: tools become declarations, and results become messages."""
