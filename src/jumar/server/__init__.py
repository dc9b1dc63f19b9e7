"""The HTTP server: a package for each protocol, beside what they share. It never imports torch."""
