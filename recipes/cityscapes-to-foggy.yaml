# Clear weather to the densest fog. With beta=all the same model scores several points higher.
src: cityscapes
tgt: foggy_cityscapes:beta=0.02
classes: [person, rider, car, truck, bus, train, motorcycle, bicycle]
protocol: coco
imgsz: 1216
train: {epochs: 100}
adapt: {epochs: 10, select: false}
published: {prior: grounded-sam, select: false}
