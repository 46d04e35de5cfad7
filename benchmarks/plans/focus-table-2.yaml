# FOCUS-SFOD's Table 2.
# The published figures use OV-SAM masks. For those, add --set prior=DIRECTORY; the recipes use Grounded SAM's.
needs: cityscapes and bdd100k
cost: About 20 GPU days for 18 runs on 36,728 images.
shared:
  irg: &irg {arch: frcnn-r50-c4, train: {short_side: 600}, settings: {protocol: voc07}, seeds: [0, 1, 2], baseline: irg, by_class: true, methods: [irg, focus]}
  pets: &pets {<<: *irg, arch: frcnn-vgg16, settings: {}, baseline: pets, methods: [pets, pets+focus]}
  simple: &simple {<<: *pets, arch: frcnn-vgg16-bn-s32, baseline: simple-sfod, methods: [simple-sfod, simple-sfod+focus]}
methods:
  pets+focus: {method: pets, clean: true, paerl: true}
  simple-sfod+focus: {method: simple-sfod, clean: true, paerl: true}
studies:
  - {<<: *irg, name: irg-bdd100k, recipe: cityscapes-to-bdd100k, published: {irg: 32.7, focus: 35.0}}
  - {<<: *pets, name: pets-bdd100k, recipe: cityscapes-to-bdd100k, published: {pets: 31.3, pets+focus: 33.1}}
  - {<<: *simple, name: simple-bdd100k, recipe: cityscapes-to-bdd100k, published: {simple-sfod: 34.3, simple-sfod+focus: 36.9}}
