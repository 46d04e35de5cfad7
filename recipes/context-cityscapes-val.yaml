# The context-bias paper's pair CST to CSV.
src: cityscapes:split=train
tgt: cityscapes:split=val
probe: {statistics: paper, cam_objects: 3000}
