"""Saves what a start on a CPU has made, so that the next imports no torch, packs no weights and captures nothing."""
