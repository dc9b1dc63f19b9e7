"""From a request's schema, pattern or word lists to a constraint that workers can enforce."""
