# Thermal to colour.
src: flir_infrared
tgt: coco
classes: [person, bicycle, car]
protocol: voc07
imgsz: 768
train: {epochs: 30}
adapt: {steps: 4000, select: false}
published: {prior: grounded-sam, select: false, epochs: 1}
