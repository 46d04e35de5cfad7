# One camera to another. Cityscapes counts vans as cars.
src: kitti:van=car
tgt: cityscapes
classes: [car]
protocol: coco
imgsz: 1216
train: {epochs: 40}
adapt: {epochs: 10, select: false}
published: {prior: grounded-sam, select: false}
