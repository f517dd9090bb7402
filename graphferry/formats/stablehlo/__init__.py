"""StableHLO modules, decoded by jaxlib into plain records."""
