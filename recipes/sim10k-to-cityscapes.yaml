# Synthetic to real. Sim10k has no split: all of it is the source.
src: sim10k:split=all
tgt: cityscapes
classes: [car]
protocol: coco
imgsz: 1216
train: {epochs: 30}
adapt: {epochs: 10, select: false}
published: {prior: grounded-sam, select: false}
