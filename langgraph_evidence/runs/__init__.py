"""Following runs, tasks, and model and tool calls through callbacks."""
