"""Adapter for timm's transforms, which `create_transform` puts in a torchvision `Compose`."""
