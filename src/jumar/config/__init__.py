"""Options and model facts as plain data. Nothing here imports torch."""
