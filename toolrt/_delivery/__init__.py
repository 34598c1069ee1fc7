"""Where results go: to their callers or the mailbox, to listeners, and into the counts."""
