"""timm's transforms. `create_transform` puts them in a torchvision `Compose`."""
