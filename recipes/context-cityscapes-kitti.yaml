# The context-bias paper's pair CST to KST.
src: cityscapes:split=train
tgt: kitti_semantics
probe: {statistics: paper, cam_objects: 3000}
