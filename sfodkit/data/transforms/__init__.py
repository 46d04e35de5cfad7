"""Image transforms: training crops, colour augmentation and contrast enhancement."""
