# The context-bias paper's pair CST to CFV.
src: cityscapes:split=train
tgt: foggy_cityscapes:beta=all
probe: {statistics: paper, cam_objects: 3000}
