"""From a request to a call that the scheduler has taken, or to its refusal."""
