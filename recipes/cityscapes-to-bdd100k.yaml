# A small dataset to a large one. BDD100k has too few trains to score.
src: cityscapes
tgt: bdd100k:timeofday=daytime
classes: [person, rider, car, truck, bus, motorcycle, bicycle]
protocol: coco
imgsz: 1216
train: {epochs: 100}
adapt: {epochs: 1, select: false}
published: {prior: grounded-sam, select: false, epochs: 5}
