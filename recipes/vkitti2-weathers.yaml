# As vkitti-weathers, on Virtual KITTI 2.
src: vkitti2:weather=clone
tgt: vkitti2:weather=fog
classes: [car, van]
protocol: coco
imgsz: 1248
train: {epochs: 50}
adapt: {epochs: 10, select: false}
