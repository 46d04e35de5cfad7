# The same scenes in another weather: fog, morning, overcast, rain or sunset, as in --tgt vkitti:weather=rain.
src: vkitti:weather=clone
tgt: vkitti:weather=fog
classes: [car, van]
protocol: coco
imgsz: 1248
train: {epochs: 50}
adapt: {epochs: 10, select: false}
