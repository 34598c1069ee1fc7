"""What a call gives back: the result, its media, and every text that the model reads."""
