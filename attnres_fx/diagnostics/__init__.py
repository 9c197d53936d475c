"""What the reads attend to, and how magnitudes change with depth."""

from attnres_fx.diagnostics.record import ChainDepth, Depth, diagnose
from attnres_fx.diagnostics.twin import PlainSum, plain_twin

__all__ = ["ChainDepth", "Depth", "PlainSum", "diagnose", "plain_twin"]
