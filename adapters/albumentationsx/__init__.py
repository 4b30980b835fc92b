"""AlbumentationsX, the successor of albumentations 2.0.8. It has the same import name."""
