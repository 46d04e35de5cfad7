# Photographs to drawings. Clipart's 1000 images serve both to adapt and to score.
src: voc:split=trainval
tgt: clipart:split=all
classes: [aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, horse, motorbike,
  person, pottedplant, sheep, sofa, train, tvmonitor]
protocol: voc07
imgsz: 800
train: {epochs: 20}
adapt: {epochs: 10, select: false}
published: {prior: grounded-sam, select: false}
