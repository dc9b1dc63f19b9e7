"""Find what a graph cannot capture, capture around it, and check the result. See docs/graphs.md."""

from jumar.graph_reports import Hazard
from jumar.graphs.standalone import CapturedModule, audit, capture

__all__ = ["CapturedModule", "Hazard", "audit", "capture"]
