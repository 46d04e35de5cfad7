# The context-bias paper's pair CST to CRV.
src: cityscapes:split=train
tgt: rainy_cityscapes
probe: {statistics: paper, cam_objects: 3000}
