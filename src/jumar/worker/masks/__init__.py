"""Which tokens a constrained sequence may draw next."""
