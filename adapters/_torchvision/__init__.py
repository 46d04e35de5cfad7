"""Model builders and preprocessing that the torchvision families share."""
