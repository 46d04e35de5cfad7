# Colour to thermal.
src: flir_visible
tgt: flir_infrared
classes: [person, bicycle, car]
protocol: voc07
imgsz: 768
train: {epochs: 30}
adapt: {epochs: 5, select: false}
published: {prior: grounded-sam, select: false}
