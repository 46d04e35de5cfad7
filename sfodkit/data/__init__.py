"""Images and labels from datasets, directories, lists and videos."""

from sfodkit.data.dataset import Dataset, Object, Sample
from sfodkit.data.io.images import ImageRef
from sfodkit.data.sources import Data, Images, list_images, open_dataset

__all__ = ["Data", "Dataset", "ImageRef", "Images", "Object", "Sample", "list_images", "open_dataset"]
