"""Engines in processes of their own, behind one front end: routed to, watched, restarted and resumed from."""
