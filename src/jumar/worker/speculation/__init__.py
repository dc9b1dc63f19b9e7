"""Making drafts. The engine says how many it wants, and the runner verifies them as part of a later step."""
