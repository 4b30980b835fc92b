"""Everything that needs FFCV itself."""
