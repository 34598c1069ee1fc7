"""What the host holds: the runtime, its sessions and handles, and their closing."""
