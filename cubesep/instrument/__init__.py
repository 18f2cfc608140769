"""Channels, beams, bandpasses, units and presets."""
