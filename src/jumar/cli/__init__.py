"""The `jumar` command. Nothing here imports torch until a command starts an engine."""
