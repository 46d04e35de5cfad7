"""Checkpoint handling that Ultralytics' YOLO and RT-DETR share."""
