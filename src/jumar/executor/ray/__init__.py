"""Workers on a Ray cluster. Ray reserves devices and keeps an actor on each; no step passes through it."""
