"""albumentations' transforms and compositions, which take HWC arrays by keyword."""
