"""Starts one replica's workers, and hands them the engine's plans."""
