"""What the host holds: sessions, their replies, updates and events, and their closing."""
