"""What to run next, and what results mean. Nothing here knows of Ray."""
