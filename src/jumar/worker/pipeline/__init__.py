"""A rank that runs one stage of a pipeline."""
