"""The parts of compare.py and report.py."""
