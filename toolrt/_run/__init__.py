"""Running bodies: tasks, cancel scopes, threads and deadlines."""
